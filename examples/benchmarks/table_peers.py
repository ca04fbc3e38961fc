"""The table generators that triflow is measured against. Each gives as many rows as it got."""

import numpy as np
import pandas as pd
import torch

# CTGAN's default of 300 epochs would take half an hour on the largest table.
CTGAN_STEPS = 4000


def with_sdv(train: pd.DataFrame, name: str, steps: int | None) -> pd.DataFrame:
    """SDV's synthesizers, which keep rounding, ranges and missing shares themselves."""
    from sdv.metadata import Metadata
    from sdv.single_table import CTGANSynthesizer, GaussianCopulaSynthesizer

    kinds = {"M": "datetime", "i": "numerical", "f": "numerical"}
    columns = {
        c: {"sdtype": kinds.get(cells.dtype.kind, "categorical")} for c, cells in train.items()
    }
    metadata = Metadata.load_from_dict({"tables": {"table": {"columns": columns}}})
    torch.manual_seed(0)
    if name == "CTGAN":
        epochs = int(np.clip((steps or CTGAN_STEPS) // (len(train) // 500), 1, 300))
        model = CTGANSynthesizer(metadata, epochs=epochs)
    else:
        model = GaussianCopulaSynthesizer(metadata)
    model.fit({"table": train})
    return model.sample(len(train))["table"]


def with_vine(train: pd.DataFrame) -> pd.DataFrame:
    """A vine on ranks with random ties, and empirical margins, so every value is a real one."""
    import pyvinecopulib

    shuffled = train.sample(frac=1, random_state=0)
    rng = np.random.default_rng(0)
    ranks = [
        cells.sample(frac=1, random_state=rng).rank(method="first", na_option="top")[shuffled.index]
        for _, cells in shuffled.apply(
            lambda c: pd.Series(pd.factorize(c, sort=True)[0], c.index)
        ).items()
    ]
    u = np.column_stack(ranks) / (len(train) + 1)
    controls = pyvinecopulib.FitControlsVinecop(family_set=[pyvinecopulib.BicopFamily.tll])
    drawn = pyvinecopulib.Vinecop.from_data(u, controls=controls).sample(len(train), seeds=[0])
    places = (drawn * len(train)).astype(int).clip(max=len(train) - 1)
    return pd.DataFrame(
        {
            name: cells.sort_values(na_position="first").array[own]
            for (name, cells), own in zip(train.items(), places.T, strict=True)
        }
    )
