"""Open a model file of any kind.

``storage/`` reads the file. The model of its kind is built from the header, gets the stored
tensors, and is checked for consistency before the user sees it. The code for a kind is imported
only when a file needs it, so a flow opens without pandas.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from triflow import memory
from triflow.cdfs import CDF
from triflow.columns import ColumnType
from triflow.files import FilePath
from triflow.flow.construction.building import from_config
from triflow.flow.construction.consistency import check_flow, check_tensors
from triflow.flow.embedding import Embedding
from triflow.modes import training_mode
from triflow.storage import read_model


class _Blank(NamedTuple):
    """An untrained model, the module that takes the file's tensors, and its consistency check."""

    model: Any
    module: nn.Module
    check: Callable[[], object]


@training_mode()  # A model that is loaded under inference_mode can then still be trained.
def load(path: FilePath, *, cdf: CDF | None = None, embedding: nn.Module | None = None) -> Any:
    """The model that was saved to this file, on the CPU.

    Args:
        path: A file written by a model's ``save``.
        cdf: The family, only if it is one of your own.
        embedding: If the flow has one, a network of the same shape. It gets the saved weights.

    Examples:
        >>> import tempfile, triflow
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     triflow.TriangularFlow(3).save(f"{folder}/model")
        ...     triflow.load(f"{folder}/model").features
        3
    """
    kind, config, tensors = read_model(path)
    try:
        with memory.building_from(sum(tensor.nbytes for tensor in tensors.values())):
            model, module, check = _build(kind, config, cdf)
        described = module.state_dict()
        saved_embedding = config.get("embedding")
        if saved_embedding or embedding is not None:
            module.embedding = Embedding.from_config(saved_embedding, embedding)
        module.load_state_dict(tensors, assign=True)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except (LookupError, TypeError, RuntimeError, AttributeError) as error:
        raise ValueError(
            f"cannot load {path}: its tensors and configuration do not match, so it is damaged "
            "or was saved with another cdf or embedding"
        ) from error
    try:
        check_tensors(described, tensors)
        check()
    except Exception as error:  # The trial runs pandas too, whose errors are of many kinds.
        raise ValueError(f"cannot load {path}: it is damaged ({error}); save it again") from error
    return model


def _build(kind: str, config: dict[str, Any], cdf: CDF | None) -> _Blank:
    if kind == "flow":  # It may be a table's own flow, which was saved by itself.
        flow = from_config(config, cdf, _KINDS)
        return _Blank(flow, flow, lambda: check_flow(flow))
    if kind == "table":
        from triflow.tables.model import table_from_config, tensors_of

        table = table_from_config(config, cdf)
        return _Blank(table, tensors_of(table), table.check_consistency)
    if kind == "series":
        from triflow.series import SeriesModel, saving

        series = SeriesModel(*saving.from_config(config, cdf))
        return _Blank(series, saving.tensors_of(series), lambda: saving.check_consistency(series))
    if kind == "multiscale":
        from triflow.multiscale import MultiscaleFlow

        model = MultiscaleFlow.from_config(config, cdf, _KINDS)
        return _Blank(model, model, model.check_consistency)
    raise ValueError(f"it is damaged, as there is no kind of model named {kind!r}")


def _read_table_column(**fields: Any) -> ColumnType:
    from triflow.tables.rules.applying.saved import COLUMN_KINDS

    return COLUMN_KINDS["Mixed"](**fields)


_KINDS = {"Mixed": _read_table_column}
