/* Writes past the processor's caches, and takes the CRC-32C on the way.

An ordinary copy first reads the memory that it overwrites, and a checksum then reads it again. For long rows, those
two are a third of what a feeder does. Only x86-64 with AVX2 has this. */

#include "_arrays.h"

#define LANE 256 /* Each step of a CRC waits for the one before, so three go side by side. */
#define STAGE (3 * LANE)

typedef struct {
    char *to;
    uint64_t state;
    size_t held, wanted; /* The stage is written out when it holds what is wanted. */
    uintptr_t coming, end; /* What is to be fetched meanwhile. */
    char stage[STAGE];
} Stream;

/* Asking for many lines at once stalls, so they are asked for while a stage is written out. */
static inline void stream_expect(Stream *stream, const char *row, size_t size) {
    fetch(stream->coming, stream->end);
    stream->coming = (uintptr_t)row, stream->end = (uintptr_t)row + size;
}

static inline void stream_open(Stream *stream, char *to) {
    size_t to_a_line = -(uintptr_t)to % LINE; /* After that, whole stages are aligned. */
    *stream = (Stream){to, UINT32_MAX, 0, to_a_line ? to_a_line : STAGE};
}

#ifdef __x86_64__
#include <immintrin.h>

#define STREAMING __attribute__((target("avx2,pclmul")))
#define PAST_A_LANE 0xb9e02b86 /* x to the power of (8 * LANE - 33), modulo the CRC's polynomial. */

static inline int can_stream(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("pclmul"); }

/* A CRC's state after a lane of zeros. */
STREAMING static inline uint64_t past_a_lane(uint64_t state) {
    __m128i product = _mm_clmulepi64_si128(_mm_cvtsi64_si128(state), _mm_cvtsi64_si128(PAST_A_LANE), 0);
    return _mm_crc32_u64(0, _mm_cvtsi128_si64(product));
}

STREAMING static void stream_stage(Stream *stream, const char *from) {
    uint64_t lanes[3] = {0}, word;
    uintptr_t coming = stream->coming, end = stream->end;
    char *to = stream->to;
    for (size_t line = 0; line < LANE; line += LINE) {
        for (size_t n = line; n < line + LINE; n += 8)
            for (size_t lane = 0; lane < 3; lane++) {
                memcpy(&word, from + lane * LANE + n, 8);
                lanes[lane] = _mm_crc32_u64(lanes[lane], word);
            }
        for (size_t n = 0; n < 3 && coming < end; n++, coming += LINE) fetch(coming, coming + 1);
        for (size_t n = 3 * line; n < 3 * (line + LINE); n += 32)
            _mm256_stream_si256((__m256i *)(to + n), _mm256_loadu_si256((const __m256i *)(from + n)));
    }
    stream->coming = coming;
    for (size_t lane = 0; lane < 3; lane++) stream->state = past_a_lane(stream->state) ^ lanes[lane];
}

STREAMING static void stream_flush(Stream *stream) {
    if (stream->held == STAGE) {
        stream_stage(stream, stream->stage);
    } else {
        for (size_t n = 0; n < stream->held; n++) stream->state = _mm_crc32_u8(stream->state, stream->stage[n]);
        memcpy(stream->to, stream->stage, stream->held);
        _mm_sfence(); /* A stream ends with such a flush. */
    }
    stream->to += stream->held, stream->held = 0, stream->wanted = STAGE;
}
#else
static inline int can_stream(void) { return 0; }

static void stream_flush(Stream *stream) {}
#endif

static inline void stream_write(Stream *stream, const char *from, size_t size) {
    while (size) {
        size_t count = size < stream->wanted - stream->held ? size : stream->wanted - stream->held;
        memmove(stream->stage + stream->held, from, count); /* As memcpy, a compiler inlines it slowly. */
        from += count, size -= count;
        if ((stream->held += count) == stream->wanted) stream_flush(stream);
    }
}

static inline uint32_t stream_close(Stream *stream) {
    stream_flush(stream);
    return ~(uint32_t)stream->state;
}
