"""What we need to know of the user's Spark context. Nothing here changes it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tfos_feed._spark.settings import Settings

if TYPE_CHECKING:
    from py4j.java_gateway import JavaObject, JVMView
    from pyspark import SparkContext
    from pyspark.sql import SparkSession


def context_of(sc: object) -> SparkContext:
    from pyspark import SparkContext
    from pyspark.sql import SparkSession

    context = sc.sparkContext if isinstance(sc, SparkSession) else sc
    if not isinstance(context, SparkContext):
        raise TypeError(f"sc must be a SparkContext or a SparkSession, not {type(sc).__name__}.")
    if context._jsc is None:
        raise ValueError("The Spark context has been stopped.")
    return context


def jvm_of(owner: SparkContext | SparkSession) -> JVMView:
    assert owner._jvm is not None
    return owner._jvm


def settings_of(sc: SparkContext) -> Settings:
    return Settings(lambda name: str(sc._jsc.sc().conf().get(name, "")) or None)


def session_of(sc: object) -> SparkSession | None:
    """The session that was given, or else the one that `df.write` would most likely use, if there is one."""
    from pyspark.sql import SparkSession

    if isinstance(sc, SparkSession):
        return sc
    known = SparkSession._activeSession, SparkSession._instantiatedSession
    return next((each for each in known if each is not None and each._sc is sc), None)


def hadoop_settings(sc: SparkContext, session: SparkSession | None) -> JavaObject:
    """A copy, with what `spark.conf.set` has added."""
    if session is None:
        return jvm_of(sc).org.apache.hadoop.conf.Configuration(sc._jsc.hadoopConfiguration())
    return session._jsparkSession.sessionState().newHadoopConf()
