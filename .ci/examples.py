"""Run every example and benchmark at a small size, on made-up files with the real ones' columns."""

import gzip
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
COMMANDS = [
    "idea.py --steps 2",
    "papers/slides.py --rows 60 --steps 3 --seeds 2 --jobs 1",
    "papers/convergence.py --rows 20 30 40 --seeds 2 --jobs 1 --steps 3",
    "papers/real_data.py . --steps 2 --seeds 2 --jobs 1",
    "recipes/pictures.py --crops 64 --steps 1",
    "recipes/stations.py . --steps 2",
    "questions/waves.py . --steps 2",
    "questions/markets.py . --steps 2 --draws 64 --every 20",
    "questions/posteriors.py . --steps 2 --observations 1",
    "benchmarks/fit.py . --sets htru2 --steps 2 --seeds 1 --settings B --jobs 1",
    "benchmarks/few_rows.py . --sets htru2 --steps 2 --seeds 1",
    "benchmarks/regression.py . --sets power --steps 2 --splits 2",
    "benchmarks/speed.py . --columns 8 --threads 1 --steps 2 --rows 256",
    "benchmarks/training.py . --cases booleans --threaded --steps 1",
    "benchmarks/ablation.py . adversarial.learners.LASSO=0.1 --cases htru2:99 abalone --steps 2",
    "benchmarks/memory.py --rows 10000",
    "benchmarks/scale.py --steps 1 --rows 50 --columns 20",
    "benchmarks/tables.py . --sets abalone --models triflow CART --steps 2 --splits 1",
    "benchmarks/many_tables.py many --steps 2",
    "benchmarks/honesty.py coverage many --first 0 --rows 30 --steps 2",
    "benchmarks/honesty.py effects many --first 0 --rows 60 --steps 2",
    "benchmarks/joint_tails.py --copulas gumbel --columns 2 --seeds 1 --draws 30000 --steps 2",
    "benchmarks/many_rows.py --rows 100 --steps 2",
    "benchmarks/synthesis.py . --sets magic --steps 2",
    "benchmarks/tails.py quantiles --seeds 1 --steps 2 --draws 1000",
    "benchmarks/tails.py spread . --sets abalone --seeds 1 --steps 2 --draws 1000",
    "benchmarks/holes.py . --sets abalone --steps 2 --rows 60",
    "benchmarks/holes.py . --incomplete --sets magic --steps 2",
    "benchmarks/noise.py . --seeds 1 --steps 2",
    "benchmarks/rubin.py --rows 40 --sets 1 --steps 2",
    "benchmarks/densities.py --targets banana --seeds 1 --steps 2",
    "benchmarks/processes.py --cases detector --rows 100 --seeds 1 --steps 2",
    "benchmarks/intervals.py --cases 0 --trials 1 --refits 2 --steps 2",
    "benchmarks/commands.py abalone.csv --steps 2 --rows 100",
    "benchmarks/interfaces.py --small --only one.row|read_table|Classifier|help|info",
    "benchmarks/series.py ett . --windows 1 --paths 4 --steps 2",
    "benchmarks/series.py weather . --paths 4 --steps 2",
    "benchmarks/panels.py . --steps 2",
    "benchmarks/fashion.py . --steps 1 --draws 2",
    "benchmarks/heads.py --rows 100 --steps 2 --seeds 1",
]


def make_files(folder: Path) -> None:
    rng = np.random.default_rng(0)

    def table(rows: int, *names: str) -> pd.DataFrame:
        return pd.DataFrame(rng.gamma(3, size=(rows, len(names))).cumsum(1), columns=names)

    for name, width in (("power_plant", 5), ("htru2", 8)):
        train, valid, test = rng.standard_normal((3, 300, width), dtype=np.float32)
        np.savez(folder / name, train=train, valid=valid, test=test)
    np.savez(folder / "power", x=train[:, 1:], y=train[:, 0], test=np.arange(60).reshape(2, -1))
    np.savez(folder / "wine_red", x=train[:, :3], train_end=200)
    hours = pd.date_range("2013-01-01", periods=400, freq="h").repeat(2)
    moves = 0.01 * (rng.standard_t(4, (1400, 4)) + rng.standard_t(4, (1400, 1)))
    files = {
        "wavesurge.csv": table(200, "wave", "surge"),
        "abalone.csv": table(200, "length", "rings").round(1).assign(sex=[*"MF"] * 100),
        "eu_stock_markets.csv": pd.DataFrame(
            np.exp(moves.cumsum(0)), columns=["DAX", "SMI", "CAC", "FTSE"]
        ),
        "nyc_weather.csv.gz": table(800, "temp", "dewp", "pressure").assign(
            time_hour=hours, origin=["EWR", "JFK"] * 400
        ),
    }
    files |= {f"magic_{part}.csv.gz": files["abalone.csv"] for part in ("train", "test")}
    (folder / "columns.json").write_text('{"magic": {"categorical": ["sex"]}}')
    for task, data, parameters in (("two_moons", 2, 2), ("slcp", 8, 5)):
        files[f"{task}_observations.csv"] = (
            table(1, *(f"data_{j}" for j in range(data))).set_axis([1]).reset_index()
        )
        files[f"{task}_reference_posterior.csv.gz"] = (
            table(20, *"abcde"[:parameters]).set_axis([1] * 20).reset_index()
        )
    files |= {f"ETTh{k}.csv.gz": table(400, "load").assign(date=hours[::2]) for k in (1, 2)}
    seasons = {"playerID": np.arange(200) // 4, "yearID": np.arange(200) % 7 * 50 + np.arange(200)}
    careers = table(200, "G").round().assign(**seasons, teamID=[*"AB"] * 100, POS=[*"CCPP"] * 50)
    files |= {f"baseball_{part}.csv.gz": careers for part in ("train", "test")}
    for part in ("train", "t10k"):
        pixels = bytes(16) + rng.bytes(100 * 28 * 28)
        labels = bytes(8) + bytes(range(10)) * 10
        (folder / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(pixels))
        (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    (folder / "many").mkdir()
    files["many/shells.csv"] = table(3500, *"abcd").round(1)
    for name, frame in files.items():
        frame.to_csv(folder / name, index=False)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        make_files(Path(folder))
        for subfolder in ("density", "tables"):
            (Path(folder) / subfolder).symlink_to(folder)

        def failed(command: str) -> bool:
            script, *options = command.split()
            words, alone = [sys.executable, EXAMPLES / script, *options], {"OMP_NUM_THREADS": "1"}
            run = subprocess.run(
                words, cwd=folder, env=os.environ | alone, capture_output=True, text=True
            )
            print(
                f"FAILED {command}\n{run.stderr[-3000:]}" if run.returncode else f"ok {script}",
                flush=True,
            )
            return run.returncode != 0

        with ThreadPoolExecutor(2) as pool:
            sys.exit(
                any(list(pool.map(failed, [c for c in COMMANDS if "".join(sys.argv[1:]) in c])))
            )


if __name__ == "__main__":
    main()
