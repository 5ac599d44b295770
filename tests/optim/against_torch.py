"""Checks that reference.hpp, which the optimizer is tested against, does what torch.optim does."""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

TOLERANCE = 1e-9


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


def take_step(rule, optimizer, event):
    """Each parameter is a group. Returns the optimizer, and how far the reference is from it."""
    parameters = []
    for index, given in enumerate(event["parameters"]):
        if optimizer is None:
            optimizer = rule([doubles(given["before"])])
        elif index == len(optimizer.param_groups):
            optimizer.add_param_group({"params": [doubles(given["before"])]})
        optimizer.param_groups[index].update(given["settings"])
        (parameter,) = optimizer.param_groups[index]["params"]
        parameter.copy_(doubles(given["before"]))
        parameter.grad = doubles(given["gradient"]) * event["scale"] if given["gradient"] else None
        parameters.append(parameter)
    norm = torch.nn.utils.clip_grad_norm_(parameters, event["max_norm"])
    optimizer.step()
    errors = [abs(float(norm) - event["norm"])]
    for parameter, given in zip(parameters, event["parameters"], strict=True):
        errors.append(float((parameter - doubles(given["after"])).abs().max()))
    return optimizer, errors


def replay(lines):
    rule = optimizer = saved = None
    errors = []
    for event in map(json.loads, lines):
        if event["event"] == "step":
            optimizer, more = take_step(rule, optimizer, event)
            errors += more
        elif event["event"] == "save":
            saved = copy.deepcopy(optimizer)
        elif event["event"] == "load":
            optimizer = copy.deepcopy(saved)
        else:
            rule, optimizer = getattr(torch.optim, event["event"]), None
    return errors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", type=Path, required=True, help="the tests' executable")
    parser.add_argument("--dir", type=Path, required=True)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        command = [options.program.resolve(), "[for-torch-optim]"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        with Path(folder, "steps.jsonl").open() as lines:
            errors = replay(lines)
    passed = len(errors) > 1000 and all(error < TOLERANCE for error in errors)
    claim = f"{len(errors)} norms and parameters are within {max(errors):.1e} of torch.optim's"
    print(f"{'ok' if passed else 'FAILED'}: {claim}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
