"""The output files. Each is updated as soon as a case ends."""

import json
import time
from pathlib import Path
from typing import Any

_FILE_NAMES = ("report.log", "results.json", "profiles.txt", "processes.log")
_MAX_PROCESS_LOG_CHARACTERS = 100_000


class Report:
    def __init__(self, output_directory: Path, machine: dict[str, Any], start_time: float) -> None:
        self.machine = machine
        self.results: dict[str, dict[str, Any]] = {}
        self._directory, self._start_time = output_directory, start_time
        output_directory.mkdir(parents=True, exist_ok=True)
        for name in _FILE_NAMES:
            (output_directory / name).unlink(missing_ok=True)
        self.log(
            f"{machine['devices']}, JAX {machine['jax']}; utilization is relative to the "
            f"bfloat16 peak, {machine['peak_flops'] / 1e12:,.1f} TFLOP/s"
        )

    @property
    def elapsed_seconds(self) -> float:
        return time.monotonic() - self._start_time

    def log(self, text: str) -> None:
        line = f"[{self.elapsed_seconds:3.0f} s] {text}"
        self._append_to_file("report.log", line)
        print(line, flush=True)

    def record_result(self, title: str, result: dict[str, Any]) -> None:
        self.results[title] = result
        for timed in filter(_is_timed, self.results.values()):
            peer_rates = [
                other["tokens_per_second"]
                for other in filter(_is_timed, self.results.values())
                if other["is_peer"] and other["workload"] == timed["workload"]
            ]
            if peer_rates and not timed["is_peer"]:
                timed["ratio_to_best_peer"] = timed["tokens_per_second"] / max(peer_rates)
        temporary_path = self._directory / "results.json.tmp"
        temporary_path.write_text(
            json.dumps({"machine": self.machine, "cases": self.results}, indent=2)
        )
        temporary_path.replace(self._directory / "results.json")
        self.log(f"{title}: {_format_result(result)}")

    def add_profile(self, title: str, profile: str) -> None:
        self._append_to_file("profiles.txt", f"==== {title}\n{profile}\n")

    def add_process_log(self, title: str, path: Path) -> None:
        text = path.read_text(errors="replace")[-_MAX_PROCESS_LOG_CHARACTERS:]
        self._append_to_file("processes.log", f"==== {title}\n{text}")

    def log_summary(self, titles: list[str]) -> None:
        lines, workload = [f"Summary; the files are in {self._directory}"], None
        for result in (self.results[title] for title in titles if title in self.results):
            if result["workload"] != workload:
                workload = result["workload"]
                lines.append(f"\n{workload}")
            lines.append(f"  {result['variant']:28}{_format_result(result)}")
            if "layout" in result:
                lines.append(f"      {result['layout']}")
        self.log("\n".join(lines))

    def has_failure(self) -> bool:
        return any(
            result["status"] == "failed" and not result["is_peer"]
            for result in self.results.values()
        )

    def _append_to_file(self, name: str, text: str) -> None:
        with (self._directory / name).open("a", encoding="utf-8") as file:
            print(text, file=file)


def _is_timed(result: dict[str, Any]) -> bool:
    return "seconds" in result


def _format_result(result: dict[str, Any]) -> str:
    if not _is_timed(result):
        return f"{result['status'].upper()}, {result['detail']}"
    fields = [
        f"{1e3 * result['seconds']:,.1f} ms",
        f"{result['tokens_per_second']:,.0f} tokens/s",
        f"{result['sequences_per_second']:,.1f} sequences/s",
        f"{result['peak_bytes'] / 1e9:.1f} GB",
    ]
    if "utilisation" in result:
        fields.append(f"{result['utilisation']:.1%} of the peak")
    if "ratio_to_best_peer" in result:
        fields.append(f"{result['ratio_to_best_peer']:.2f}x the best peer")
    return ", ".join(fields)
