"""Measure how long a save holds up training, when it blocks and when it is written in the background.

    python benchmarks/saving.py

The stall is the time between the end of the saved step and the start of the next. Writing in the background also takes
processor time from the steps that follow, so the whole cost over the run is shown too.
"""

import argparse
import statistics
import tempfile
import time

import treadle


class StepTimer(treadle.Callback):
    def __init__(self):
        self.step_ends = []
        self.step_seconds = []

    def after_step(self, state, result):
        self.step_ends.append(time.perf_counter())
        self.step_seconds.append(result.metrics["step_seconds"])

    def stall_before(self, index):
        """Return the time between the start of the step at this index and the end of the step before it."""
        return self.step_ends[index] - self.step_ends[index - 1] - self.step_seconds[index]


def train(options, *, background):
    """Train with regular saves, and return the timer that watched the steps."""
    completion = " ".join(str(number) for number in range(30))
    rows = [{"prompt": f"{number}: count.", "completion": completion} for number in range(100, 200)]
    timer = StepTimer()
    # The run is saved in the working directory, because the system's temporary folder may not be on a real disk.
    with tempfile.TemporaryDirectory(dir=".") as out:
        settings = treadle.SFT(
            model=options.model,
            out=out,
            steps=options.every * (options.saves + 1),
            batch_size=4,
            data=treadle.DataOptions(train=rows),
            save=treadle.SaveOptions(every_steps=options.every, keep=1, background=background),
            log=treadle.LogOptions(level="warning"),
        )
        treadle.train(settings, callbacks=[timer])
    return timer


def measure(name, options, *, background):
    """Print what one way of saving costs, and return its mean stall in seconds."""
    timer = train(options, background=background)
    steps_after_saves = range(options.every, len(timer.step_ends), options.every)
    stall = statistics.mean(timer.stall_before(index) for index in steps_after_saves)
    seconds_since_first_save = timer.step_ends[-1] - timer.step_ends[options.every - 1]
    cycle = seconds_since_first_save / options.saves
    print(f"{name:12}stall {stall:5.2f} s; {options.every} steps and one save take {cycle:5.2f} s")
    return stall


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--every", type=int, default=4, help="Take this many steps between saves.")
    parser.add_argument("--saves", type=int, default=3, help="Time this many saves.")
    options = parser.parse_args()
    blocking_stall = measure("blocking", options, background=False)
    background_stall = measure("background", options, background=True)
    print(f"A background save stalls training for {background_stall / blocking_stall:.2f} of a blocking one's time")


if __name__ == "__main__":
    main()
