/* Numbers the different ones among short values, so that a category's string is made once and not for each row. */

#include <stdint.h>
#include <string.h>

#define WORD 16 /* Bytes, at most. */
#define MOST_WORDS 2048
#define SLOT_BITS 14
#define SPREAD 0x9e3779b97f4a7c15 /* 2^64 over the golden ratio. */

typedef struct {
    uint64_t bytes[WORD / 8];
    size_t size;
} Word;

typedef struct {
    uint16_t slots[1 << SLOT_BITS]; /* A word's number plus one, or 0. */
    Word words[MOST_WORDS];
    int count;
} Words;

static inline void words_open(Words *words) { memset(words->slots, 0, sizeof words->slots), words->count = 0; }

/* Or -1, if it is too long or one too many. There are `readable` bytes from `data` on. */
static inline int number_of(Words *words, const char *data, size_t size, size_t readable) {
    static const uint64_t ones[2 * WORD / 8] = {UINT64_MAX, UINT64_MAX};
    uint64_t bytes[2], mask[2];
    char last[WORD] = {0};
    if (size > WORD) return -1;
    memcpy(bytes, readable < WORD ? memcpy(last, data, size) : data, WORD);
    memcpy(mask, (const char *)ones + WORD - size, WORD);
    uint64_t low = bytes[0] & mask[0], high = bytes[1] & mask[1], mixed = (low ^ high * SPREAD) * SPREAD;
    for (size_t slot = (mixed ^ mixed >> 32) * SPREAD >> (64 - SLOT_BITS);; slot = (slot + 1) % (1 << SLOT_BITS)) {
        int number = words->slots[slot] - 1;
        if (number < 0) {
            if (words->count == MOST_WORDS) return -1;
            words->words[words->count] = (Word){{low, high}, size};
            return (words->slots[slot] = ++words->count) - 1;
        }
        const Word *word = words->words + number;
        if (word->bytes[0] == low && word->bytes[1] == high && word->size == size) return number;
    }
}
