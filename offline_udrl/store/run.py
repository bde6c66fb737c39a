"""The directory of one run, which is one seed of one method on one dataset.

policy.pt       the weights and the normalisers
run.json        written last, so its presence means that training finished
eval-HASH.json  one for each set of evaluation settings and version of the code
update-N.pt     the policy after N updates, for `eval.checkpoints`
resume.pt       only while training is unfinished
failure.json    only after a failure
"""

import dataclasses
import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import filelock

from offline_udrl.core import files
from offline_udrl.core.settings import Eval
from offline_udrl.store.migrations import ONLINE_RECORD
from offline_udrl.store.records import EvaluationRecord, FailureRecord, RunRecord, ScoringCode

RUN_RECORD, FAILURE_RECORD, POLICY_FILE = "run.json", "failure.json", "policy.pt"


@dataclass(frozen=True)
class Run:
    directory: Path
    seed: int

    @property
    def policy_path(self) -> Path:
        return self.directory / POLICY_FILE

    @property
    def onnx_path(self) -> Path:
        return self.directory / "policy.onnx"

    @property
    def resume_path(self) -> Path:
        return self.directory / "resume.pt"

    @property
    def replay_directory(self) -> Path:
        """Where an online run writes all that it collected, as a Minari dataset."""
        return self.directory / "replay"

    @property
    def tensorboard_directory(self) -> Path:
        return self.directory.parents[3].joinpath("tensorboard", *self.directory.parts[-3:])

    def get_snapshot_path(self, update_count: int) -> Path:
        """Return the path of the policy as it was after `update_count` updates."""
        return self.directory / f"update-{update_count}.pt"

    def get_chunk_path(self, index: int) -> Path:
        """Return the path of one part of the episodes that an unfinished online run has collected."""
        return self.directory / "chunks" / f"{index}.pt"

    def lock(self, timeout: float) -> filelock.BaseFileLock:
        """Return the lock that lets several processes share the store. A negative `timeout` waits indefinitely."""
        return filelock.FileLock(self.directory / ".lock", timeout=timeout)

    def delete_partial_files(self) -> None:
        """Delete what a killed attempt was writing. The caller must hold the lock."""
        for path in self.directory.glob(".partial-*"):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)

    def read_record(self) -> RunRecord | None:
        """Return the run's record, or None if its training has not finished."""
        record = RunRecord.read_optional(self.directory / RUN_RECORD)
        return record or RunRecord.read_optional(self.directory / ONLINE_RECORD)

    def is_trained(self, snapshot_updates: Sequence[int] = ()) -> bool:
        """Return whether training finished, the policy is intact, and each of `snapshot_updates` was kept."""
        paths = [self.policy_path, *map(self.get_snapshot_path, snapshot_updates)]
        record = self.read_record() if all(map(Path.exists, paths)) else None
        return record is not None and record.policy in (None, self._hash_policy())

    def finish(self, record: RunRecord) -> None:
        """Mark the training as finished. Its policy must be written already, unless it was trained elsewhere."""
        policy_hash, previous = self._hash_policy(), self.read_record()
        if policy_hash and (previous is None or previous.policy != policy_hash):
            for path in self.directory.glob("eval-*.json"):  # these scored a policy that was lost
                path.unlink()
        record.model_copy(update={"policy": policy_hash}).write(self.directory / RUN_RECORD)
        self.resume_path.unlink(missing_ok=True)
        shutil.rmtree(self.get_chunk_path(0).parent, ignore_errors=True)

    def _hash_policy(self) -> str | None:
        return hashlib.sha256(self.policy_path.read_bytes()).hexdigest() if self.policy_path.exists() else None

    def read_failure(self) -> FailureRecord | None:
        return FailureRecord.read_optional(self.directory / FAILURE_RECORD)

    def write_failure(self, failure: FailureRecord) -> None:
        failure.write(self.directory / FAILURE_RECORD)

    def clear_failure(self) -> None:
        (self.directory / FAILURE_RECORD).unlink(missing_ok=True)

    def has_evaluation(self, settings: Eval, code: ScoringCode) -> bool:
        """Return whether the policy has been scored with `settings` by the code that `code` hashes."""
        return self._get_evaluation_path(settings, code).exists()

    def read_evaluation(self, settings: Eval, code: ScoringCode) -> EvaluationRecord | None:
        return EvaluationRecord.read_optional(self._get_evaluation_path(settings, code))

    def read_evaluations(self) -> list[EvaluationRecord]:
        """Return all evaluations, oldest first."""
        paths = sorted(self.directory.glob("eval-*.json"), key=lambda path: path.stat().st_mtime_ns)
        return list(map(EvaluationRecord.read, paths))

    def write_evaluation(self, evaluation: EvaluationRecord) -> None:
        evaluation.write(self._get_evaluation_path(evaluation.settings, evaluation.code))

    def _get_evaluation_path(self, settings: Eval, code: ScoringCode) -> Path:
        fields = dataclasses.asdict(settings)
        if not settings.changes_environment:  # the name is then that of a record which lacks these two settings
            del fields["env"], fields["env_kwargs"]
        return self.directory / f"eval-{files.hash_json([fields, code.model_dump()])}.json"


def find_policy_file(path: Path) -> Path:
    """Return the policy's file, given that file or a run's directory."""
    return path / POLICY_FILE if path.is_dir() else path
