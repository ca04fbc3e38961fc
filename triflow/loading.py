"""Open a model file of any kind."""

from typing import Any

from torch import nn

from triflow import memory
from triflow.cdfs import CDF
from triflow.consistency import check_model, check_tensors
from triflow.files import FilePath
from triflow.flow import TriangularFlow
from triflow.flow.embedding import Embedding
from triflow.modes import training_mode
from triflow.multiscale import MultiscaleFlow
from triflow.storage import read_model
from triflow.tables import TableModel

_KINDS: dict[str, Any] = {"flow": TriangularFlow, "multiscale": MultiscaleFlow, "table": TableModel}


@training_mode()  # so that the model can train, wherever it was loaded
def load(path: FilePath, *, cdf: CDF | None = None, embedding: nn.Module | None = None) -> Any:
    """The model that was saved to this file, on the CPU.

    Args:
        path: A file written by a model's ``save``.
        cdf: The family, only if it is one of your own.
        embedding: If the flow has one, a network of the same build. It gets the saved weights.
    """
    kind, config, tensors = read_model(path)
    try:
        with memory.building_from(sum(tensor.nbytes for tensor in tensors.values())):
            model = _KINDS[kind].from_config(config, cdf)
        described = getattr(model, "flow", model).state_dict()
        if (saved := config.get("embedding")) or embedding is not None:
            model.embedding = Embedding.from_config(saved, embedding)
        model.load_state_dict(tensors, assign=True)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    except (LookupError, TypeError, RuntimeError, AttributeError) as error:
        raise ValueError(
            f"cannot load {path}: its tensors and configuration do not match, so it is damaged "
            "or was saved with another cdf or embedding"
        ) from error
    try:
        check_tensors(described, tensors)
        check_model(model)
    except Exception as error:  # the trial runs pandas too, whose errors are of many kinds
        raise ValueError(f"cannot load {path}: it is damaged ({error}); save it again") from error
    return model
