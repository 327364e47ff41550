"""A job of several allocations, each queued behind the one before. Slurm cancels the rest if one does not succeed."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from curator_cluster import text
from curator_cluster.errors import BadInput, Problem
from curator_cluster.jobdir.job import JobDirectory
from curator_cluster.jobdir.state import JobRecord, slurm_ids
from curator_cluster.jobfile import JobFile
from curator_cluster.platforms import slurm
from curator_cluster.platforms.base import Request, Sending
from curator_cluster.platforms.slurm import options
from curator_cluster.slurm import queue


@dataclass(kw_only=True)
class _Later(Sending):
    """What sbatch says of a later allocation goes into the job's list of them."""

    whole: Sending

    def note(self, keys: JobRecord) -> None:
        self.record.update(keys)
        self.whole.note({})


def request(parts: Sequence[JobFile], job: JobDirectory, environ: Mapping[str, str]) -> Request:
    clusters = {options.clusters(part, environ) or "" for part in parts}
    if len(clusters) > 1 or "," in min(clusters):
        raise BadInput(f"{parts[0].path}: Slurm can queue one stage behind another only within a cluster: name one.")
    if clusters == {""}:
        with contextlib.suppress(Problem):  # if Slurm does not answer, sbatch will say so
            if own := queue.own_cluster_in_federation():
                environ = {**environ, "SBATCH_CLUSTERS": own}
    requests = [slurm.request(part, job, environ, number) for number, part in enumerate(parts)]
    titles = [f"stage {text.some(stage.name for stage in part.stages)}" for part in parts]

    def trial() -> str:
        opinions = []
        for title, one in zip(titles, requests, strict=True):
            try:
                opinions.append(f"{title}: {one.trial() if one.trial else ''}")
            except BadInput as refusal:
                raise BadInput(f"{title}: {refusal.outcome.reason}", refusal.outcome.detail) from None
        return "\n".join(opinions)

    def send(sending: Sending) -> None:
        later = [JobRecord(id=None) for _ in parts[1:]]
        sending.note({"later": later})
        for number, one in enumerate(requests):
            try:
                sending.check_not_stopped()
                if number:
                    later[number - 1]["behind"] = [known for known in slurm_ids(sending.record) if known]
                one.send(_Later(job, record=later[number - 1], whole=sending) if number else sending)
            except BaseException as error:
                if number:
                    _withdraw(sending)
                if isinstance(error, BadInput):
                    raise BadInput(f"{titles[number]}: {error.outcome.reason}", error.outcome.detail) from None
                raise

    texts = [
        f"# Allocation {number + 1} of {len(parts)}, for {titles[number]}"
        + (f", with --dependency=afterok on allocation {number}" if number else "")
        + f"\n{one.text}"
        for number, one in enumerate(requests)
    ]
    return Request("\n".join(texts), send, [warning for one in requests for warning in one.warnings], trial)


def _withdraw(sending: Sending) -> None:
    """Half a pipeline is not what was asked for."""
    for job_id in reversed(slurm_ids(sending.record)):
        if job_id:
            queue.cancel(job_id, sending.record.get("cluster"))
    del sending.record["sent"]
    sending.note({"id": None, "later": []})
