"""Has lm-evaluation-harness score small tasks through preheat and through transformers, and compares the two.

    python -m benchmarks.harness [--model MODEL] [--serve-args "--device cpu"]

It fails if a metric, or any one loglikelihood, differs by more than 1%. The first run installs the harness, unmodified,
into an environment of its own in the user's cache folder.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from typing import NamedTuple

from preheat.utils.hub import find_model
from tests.support.models import SMOLLM2
from tests.support.server import Server

REQUIREMENT = "lm_eval[hf,api]==0.4.13"
TASKS = Path(__file__).with_name("harness_tasks")
TOLERANCE = 0.01


class Scores(NamedTuple):
    metrics: dict[str, float]
    loglikelihoods: list[float]


def install_harness() -> Path:
    """Returns the path of the harness's program, and installs that if it is missing."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "preheat-ci", "lm-eval")
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=True)
    subprocess.run([folder / "bin" / "pip", "install", "--quiet", REQUIREMENT], check=True)
    return folder / "bin" / "lm_eval"


def evaluate(program: Path, backend: str, model_arguments: str) -> Scores:
    """Runs all the tasks on one of the harness's backends."""
    tasks = [f"preheat_{path.stem}" for path in sorted(TASKS.glob("*.yaml"))]
    with tempfile.TemporaryDirectory() as output:
        command = [str(program), "--model", backend, "--model_args", model_arguments, "--device", "cpu"]
        command += ["--include_path", ".", "--tasks", ",".join(tasks), "--batch_size", "4"]
        command += ["--log_samples", "--output_path", output]
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": f"{output}/datasets"}
        finished = subprocess.run(command, cwd=TASKS, env=environment, capture_output=True, text=True, check=False)
        if finished.returncode:
            sys.exit(f"The harness failed on its {backend} backend:\n{finished.stderr}")
        [results] = Path(output).rglob("results_*.json")
        samples = [line for path in sorted(Path(output).rglob("samples_*")) for line in path.read_bytes().splitlines()]
        return Scores(read_metrics(results), [value for sample in samples for value in read_loglikelihoods(sample)])


def read_metrics(results: Path) -> dict[str, float]:
    return {
        f"{task} {name.removesuffix(',none')}": value
        for task, metrics in json.loads(results.read_bytes())["results"].items()
        for name, value in metrics.items()
        if name.endswith(",none") and "stderr" not in name
    }


def read_loglikelihoods(sample: bytes) -> list[float]:
    """Returns the answer to each of a document's requests. Most come in a pair with whether they are greedy."""
    return [float(each[0] if isinstance(each, list) else each) for each in json.loads(sample)["filtered_resps"]]


def relative_difference(value: float, reference: float) -> float:
    return abs(value - reference) / (abs(reference) or 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=SMOLLM2, help="a Hugging Face checkpoint")
    parser.add_argument("--serve-args", default="--device cpu", help="flags for `preheat serve`")
    arguments = parser.parse_args()

    program = install_harness()
    folder = find_model(arguments.model, ["*.json", "*.safetensors"]).resolve()
    with Server(folder, *shlex.split(arguments.serve_args)) as server:
        connection = f"model={folder},base_url={server.url}/v1/completions,tokenizer_backend=huggingface"
        ours = evaluate(program, "local-completions", connection)
    reference = evaluate(program, "hf", f"pretrained={folder},dtype=float32")

    differences = [
        relative_difference(*pair) for pair in zip(ours.loglikelihoods, reference.loglikelihoods, strict=True)
    ]
    print(f"{len(differences)} loglikelihoods differ by at most {max(differences):.4%}")
    print(f"{'':34}{'transformers':>14}{'preheat':>14}{'difference':>12}")
    for name, expected in reference.metrics.items():
        differences.append(relative_difference(ours.metrics[name], expected))
        print(f"{name:34}{expected:14.4f}{ours.metrics[name]:14.4f}{differences[-1]:12.4%}")
    if not all(difference <= TOLERANCE for difference in differences):
        sys.exit(f"The two differ by more than {TOLERANCE:.0%}.")


if __name__ == "__main__":
    main()
