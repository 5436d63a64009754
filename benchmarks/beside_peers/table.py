"""Writes the results as Markdown: the ratios, the machine and the method, and every trial of every peer."""

import statistics
import textwrap

from benchmarks.beside_peers.search import fastest
from benchmarks.beside_peers.sides import treadle_side
from benchmarks.beside_peers.trial import CLEARLY_SLOWER
from benchmarks.beside_peers.workloads import WORKLOADS

START = "<!-- benchmarks/beside_peers writes what follows -->"
END = "<!-- benchmarks/beside_peers has written up to here -->"
QLORA_MEMORY_TARGET = 0.35

METHOD = (
    "Each trial has its own process. Both sides get the same model and batches, and train with fused AdamW. treadle "
    "has its default flags. It runs before and after the peers, in the same sitting, and the mean of its two times "
    "counts. A time is the mean of the steps that follow one of warm-up. `generate` and `serve` are greedy, and are "
    "compared by the time for each generated token. Start-up runs to the end of the first step.",
    "A peer's fastest set-up is searched for one factor at a time. A trial is ended once it has taken "
    f"{CLEARLY_SLOWER} times as long as the best so far. With `torch.compile` the batches repeat until each has run "
    "with no compiling, and only those steps are timed. The time of precomputed reference log-probs is shared out over "
    "the steps. No side cuts long rows. TRL trains on one more token in each reply, the line break after its end. "
    "TRL's packing is not tried, since it changes which rows a step has, and "
    "padding-free batches stand for it. TRL always computes its loss in chunks. Kernels for GPUs alone, and vLLM, are "
    "not tried. In the `classify` rows the Trainer may group texts by length, which changes the rows of a step but not "
    "those of the trial, and may train without dropout, as treadle does.",
    "The peer's peak is the smallest of its finished trials, in training with float32 master weights. It is left out "
    "where no such trial finished. treadle's peak includes its last checkpoint and its export, which the peers leave "
    "out. The share is of the machine's fastest matmul in any precision, and in training it counts the operations of "
    "the language model's trained passes alone, without sampling, references, teachers or vision towers. For a single "
    "reply it is the share of the memory bandwidth, with each weight read once for each token. Nobody has tuned "
    "treadle on the rows that are held out.",
)


def number(value, form=".2f"):
    return "" if value is None else format(value, form)


def seconds(value):
    return "" if value is None else f"{value:#.3g}".rstrip(".")


def markdown_table(titles, rows):
    lines = [f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
    for cells in rows:
        escaped = [cell.replace("|", "\\|") for cell in cells]
        lines.append(f"| {' | '.join(escaped)} |")
    return "\n".join(lines)


def describe_setup(setup):
    words = []
    for key, value in setup.items():
        name = key.replace("_", " ")
        if key == "precision":
            words.append(value)
        elif value is True:
            words.append(name)
        else:
            words.append(f"{name} {value}")
    return ", ".join(words)


def describe_outcome(trial):
    if not trial.is_finished:
        return f"{trial.status.capitalize()}. {trial.note}"
    figures = f"{seconds(trial.mean('seconds'))} s, {trial.peak_gb:.2f} GB, start-up {trial.start_up_seconds:.0f} s"
    return f"{figures}. {trial.note}".strip()


def describe_trial(trial):
    return f"{trial.side} ({describe_setup(trial.setup) or 'default flags'}): {describe_outcome(trial)}"


class Row:
    """The figures of one row, from its complete record."""

    def __init__(self, name, record):
        self.name = name
        self.workload = WORKLOADS[name]
        self.record = record
        self.ours = [trial for trial in record.ours if not trial.setup]
        self.our_cost = statistics.fmean(trial.cost(self.workload) for trial in self.ours)
        self.our_peak_gb = max(trial.peak_gb for trial in self.ours)
        of_this_sitting = [trial for trial in record.peers if trial.sitting == record.sitting]
        self.best = fastest(of_this_sitting, self.workload)
        self.defaults = None
        if self.best:
            defaults = [
                trial for trial in of_this_sitting if trial.side == self.best.side and "defaults" in trial.setup
            ]
            self.defaults = fastest(defaults, self.workload)

    def our_trial(self, setup):
        return fastest([trial for trial in self.record.ours if trial.setup == setup], self.workload)

    def time(self, trial):
        return self._with_unit(trial.cost(self.workload)) if trial else ""

    def our_time(self):
        return self._with_unit(self.our_cost)

    def _with_unit(self, cost):
        if self.workload.is_timed_by_token:
            return f"{seconds(1000 * cost)} ms a token"
        return f"{seconds(cost)} s"

    def ratio_to(self, trial):
        return trial.cost(self.workload) / self.our_cost if trial else None

    def target(self):
        target = self.workload.target
        if target and self.best and self.ratio_to(self.best) < target:
            return f"{target}, missed"
        return number(target, "g")

    def peaks(self):
        peers = [trial for trial in self.record.peers if trial.is_finished]
        if self.workload.trains:
            peers = [trial for trial in peers if trial.float32_masters]
        if not peers:
            return number(self.our_peak_gb)
        return f"{self.our_peak_gb:.2f}, {min(trial.peak_gb for trial in peers):.2f}"

    def share(self):
        machines = self.record.machines
        step_seconds = statistics.fmean(trial.mean("seconds") for trial in self.ours)
        if bytes_read := self.ours[0].mean("bytes_read"):
            bandwidth = statistics.fmean(machine.bytes_per_second for machine in machines)
            return f"{bytes_read / step_seconds / bandwidth:.0%} of {bandwidth / 1e9:.0f} GB/s"
        if flops := self.ours[0].mean("flops"):
            rate = statistics.fmean(machine.best_flops for machine in machines)
            return f"{flops / step_seconds / rate:.0%} of {rate / 1e9:.0f} GFLOP/s"
        return ""

    def both(self, figure):
        """Return a figure of treadle's first trial and of the best peer's, as one cell."""
        figures = [figure(trial) for trial in (self.ours[0], self.best) if trial]
        return ", ".join(figures) if all(figures) else ""


def complete_rows(records):
    return [Row(name, records[name]) for name in WORKLOADS if name in records and records[name].is_complete]


def summary(records):
    titles = ["Row", "Work", "treadle", "Best peer", "Ratio", "Target", "Peak GB, ours and the peer's", "Share"]
    lines = []
    for row in complete_rows(records):
        about = row.workload.about + (" (held out)" if row.workload.held_out else "")
        peer = f"{row.best.side}, {row.time(row.best)}" if row.best else "None"
        ratio = f"**{row.ratio_to(row.best):.2f}**" if row.best else ""
        lines.append([f"`{row.name}`", about, row.our_time(), peer, ratio, row.target(), row.peaks(), row.share()])
    return markdown_table(titles, lines)


def details(rows):
    titles = ["Row", "The peer's best set-up", "Ratio to its defaults", "Start-up s, ours and its"]
    titles += ["Tokens in a step, ours and its", "treadle before and after", "Without the kernels"]
    lines = []
    for row in rows:
        cells = [
            f"`{row.name}`",
            describe_setup(row.best.setup) if row.best else "",
            number(row.ratio_to(row.defaults)),
            row.both(lambda trial: number(trial.start_up_seconds, ".0f")),
            row.both(lambda trial: number(trial.mean("tokens"), ".0f")),
            ", ".join(row.time(trial) for trial in row.ours),
            row.time(row.our_trial(treadle_side.WITHOUT_KERNELS)),
        ]
        lines.append(cells)
    return markdown_table(titles, lines)


def remarks(records):
    """Return sentences on the machines, on QLoRA's memory, and on the rows that have no figures."""
    rows = complete_rows(records)
    sentences = []
    rows_by_machine = {}
    for row in rows:
        rows_by_machine.setdefault(row.record.machines[0].description, []).append(row)
    for description, its_rows in rows_by_machine.items():
        measured = its_rows[0].record.machines[0]
        which = "All rows"
        if len(rows_by_machine) > 1:
            which = "The rows " + ", ".join(f"`{row.name}`" for row in its_rows)
        sentences.append(f"{which} ran on {description}.")
        rates = f"{measured.float32_flops / 1e9:.0f} GFLOP/s in float32, and {measured.bfloat16_flops / 1e9:.1f}"
        sentences.append(f"A matmul there reaches {rates} in bfloat16.")
        if measured.emulates_bfloat16:
            sentences.append("So bfloat16 is emulated, and the peers' defaults ran in float32.")
    for row in rows:
        if unquantized := row.our_trial(treadle_side.FLOAT32_LORA):
            share = row.our_peak_gb / unquantized.peak_gb
            sentences.append(f"`{row.name}` takes {share:.2f} of float32 LoRA's memory (target {QLORA_MEMORY_TARGET}).")
    timed = [row.name for row in rows]
    missing = [f"`{name}`" for name in WORKLOADS if name not in timed]
    if missing:
        sentences.append(f"These rows have no figures yet: {', '.join(missing)}.")
    return " ".join(sentences)


def all_trials(records):
    """Return a folded table of every peer's trials, and of any trial of treadle's that failed."""
    lines = []
    for name in WORKLOADS:
        if name in records:
            our_failures = [trial for trial in records[name].ours if not trial.is_finished]
            for trial in our_failures + records[name].peers:
                lines.append([f"`{name}`", trial.side, describe_setup(trial.setup), describe_outcome(trial)])
    table = markdown_table(["Row", "Side", "Set-up", "A step, or why there is none"], lines)
    return f"<details><summary>Every set-up that was tried or skipped</summary>\n\n{table}\n\n</details>"


def has_marks(page_text):
    return END in page_text.partition(START)[2]


def write_into(page, records):
    """Replace what lies between the page's two marks."""
    before, _, rest = page.read_text().partition(START)
    after = rest.partition(END)[2]
    prose = [textwrap.fill(text, width=120, break_on_hyphens=False) for text in (remarks(records), *METHOD)]
    parts = [summary(records), *prose, details(complete_rows(records)), all_trials(records)]
    page.write_text("\n\n".join([before + START, *parts, END + after]))
