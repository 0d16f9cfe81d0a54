"""What a fitted model of `tfos_feed.ml` holds, and how that is saved.

model/  what it scores with: the SavedModel of `_ml/graph.py`, or in format 1 a .keras file
keras/  from format 2 on, the .keras file for `getModel`, unless Keras's format would change the model
"""

from __future__ import annotations

import secrets
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tfos_feed._core.signature import PYTHON_CALLS
from tfos_feed._ml.job import Facts, Fitted
from tfos_feed._ml.scoring.loading import keras_model
from tfos_feed._ml.stages import shipping
from tfos_feed._ml.stages.shipping import Shipped
from tfos_feed._spark.engine import Engine


@dataclass(frozen=True)
class Contents:
    scoring: Shipped
    keras: Shipped | None
    facts: Facts

    @classmethod
    def of(cls, fitted: Fitted, name: str) -> Contents:
        def shipped(files: dict[str, bytes], loading: bytes | None = None) -> Shipped:
            return Shipped(name, secrets.token_hex(16), files, loading)

        keras = shipped({"model.keras": fitted.keras_file}, fitted.loading) if fitted.keras_file else None
        return cls(shipped(fitted.graph), keras, fitted.facts)

    @classmethod
    def restored(cls, engine: Engine, path: str, loading: bytes | None, **facts: Any) -> Contents:
        known, scoring = Facts(**facts), shipping.ship(engine, f"{path}/model", loading)
        if scoring.is_keras or known.why_no_keras:
            return cls(scoring, scoring if scoring.is_keras else None, known)
        return cls(scoring, shipping.ship(engine, f"{path}/keras", loading), known)

    def stored(self, engine: Engine, path: str) -> dict[str, Any]:
        shipping.publish(engine, self.scoring, f"{path}/model")
        if self.keras and self.keras is not self.scoring:
            shipping.publish(engine, self.keras, f"{path}/keras")
        return {"loading": self.keras and self.keras.loading, **asdict(self.facts)}

    def keras_model(self) -> Any:
        if self.keras is None:
            raise _not_the_same(str(self.facts.why_no_keras))
        with tempfile.TemporaryDirectory(prefix="tfos_feed-") as folder:
            (file := Path(folder, "model.keras")).write_bytes(*self.keras.files.values())
            try:
                model = keras_model(file, self.keras.loading, compile=True)
            except (
                TypeError,
                ValueError,
            ):  # A loss or a metric that Keras cannot load is no reason to go without.
                model = keras_model(file, self.keras.loading, compile=False)
        if known := self.facts.probe:
            from tfos_feed._ml import forward, probe

            notes, rows = [probe.Note(*each) for each in known["notes"]], probe.made_up(known["shapes"])
            if layer := probe.differing_layer(notes, model, lambda: forward.raw_results(model, rows)):
                raise _not_the_same(probe.DIFFERS.format(layer))
        return model

    def export(self, engine: Engine, uri: str) -> None:
        if PYTHON_CALLS in self.scoring.files:
            raise ValueError(
                "The model calls Python, through tf.py_function or tf.numpy_function, and no server could run that. "
                "Write that part with TensorFlow's ops."
            )
        if not self.scoring.is_keras:
            return shipping.publish(engine, self.scoring, uri)
        with tempfile.TemporaryDirectory(prefix="tfos_feed-") as folder:
            self.keras_model().export(folder, verbose=False)
            found = (file for file in Path(folder).rglob("*") if file.is_file())
            files = {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}
        return shipping.publish(engine, Shipped(uri, "", files), uri)


def _not_the_same(why: str) -> ValueError:
    return ValueError(
        f"getModel cannot give the model that was trained. {why.rstrip('.')}. Keep a layer's constants in weights or "
        "in its get_config, and use def in place of lambda. transform, save and export do not need that."
    )
