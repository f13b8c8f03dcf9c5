"""Video jobs on disk, so that they outlive the process: `<id>.json`, and once it is finished `<id>.mp4`."""

import json
import logging
import secrets
import time
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ...errors import Error, OptionError
from ...generation.files import check_room, save_file

FORMAT_VERSION = 1
CUT_OFF = {"code": "interrupted", "message": "the server stopped before this video was finished"}
VideoJob = dict[str, Any]  # as the API shows it


def _move_jobs(old: Path, new: Path) -> None:
    """Moves a folder's jobs, even to another disk. At any moment, each is whole in one of the two folders."""
    with FileLock(old / ".lock", blocking=False):
        files = [*sorted(old.glob("video_*.mp4")), *sorted(old.glob("video_*.json"))]
        new.mkdir(mode=0o700, parents=True, exist_ok=True)
        for file in files:
            save_file(file.read_bytes(), new / file.name)
        for file in reversed(files):
            file.unlink()


def move_videos(old: Path, new: Path) -> None:
    """Moves each port's jobs out of `old`, where earlier releases kept them. A running server's stay."""
    for folder in sorted({x.parent for x in old.glob("*/video_*")}):
        try:
            if (new / folder.name).resolve() != folder.resolve():
                _move_jobs(folder, new / folder.name)
        except Timeout:
            continue
        except (OSError, Error) as error:
            raise OptionError(f"cannot move the videos in {folder} to {new}: {error}. Or give --video-dir") from error


class VideoStore:
    """Keeps video jobs and their files in a folder, which it locks against other servers.

    A file that it cannot read is left alone.
    """

    def __init__(self, folder: Path, kept_s: float) -> None:
        self.folder, self._kept_s, self._jobs = folder, kept_s, dict[str, VideoJob]()
        self._lock = FileLock(folder / ".lock", thread_local=False)
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except Timeout:
            raise OptionError(f"another server keeps its videos in {folder}: give another --video-dir") from None
        except OSError as error:
            raise OptionError(f"cannot keep videos in {folder}: {error.strerror}") from error
        check_room(folder / "probe")
        for draft in folder.glob(".sd-npu-*.part"):
            draft.unlink()
        for job in filter(None, map(self._read, sorted(folder.glob("video_*.json")))):
            self._jobs[job["id"]] = job
            if job["status"] in ("queued", "in_progress"):
                self.end(job, error=CUT_OFF)

    @staticmethod
    def _read(path: Path) -> VideoJob | None:
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] != FORMAT_VERSION:
                raise ValueError(f"it has format version {stored['format_version']}")
            if (job := stored["job"])["id"] != path.stem or not {"status", "expires_at"} <= job.keys():
                raise ValueError("it was altered")
        except (OSError, ValueError, KeyError, TypeError) as error:
            logging.getLogger("sd_npu.serve").warning("%s is left out: %s", path, error)
            return None
        return job

    def close(self) -> None:
        self._lock.release()

    def content(self, job: VideoJob) -> Path:
        return self.folder / f"{job['id']}.mp4"

    def _save(self, job: VideoJob) -> None:
        stored = json.dumps({"format_version": FORMAT_VERSION, "job": job}).encode()
        save_file(stored, self.content(job).with_suffix(".json"))

    def add(self, facts: VideoJob) -> VideoJob:
        """Stores and returns a new, queued job. Its id starts with the time, so ids sort by age."""
        job = {"id": f"video_{time.time_ns():016x}{secrets.token_hex(12)}", "object": "video", **facts}
        job |= {"status": "queued", "progress": 0, "created_at": int(time.time())}
        job |= dict.fromkeys(("completed_at", "expires_at", "error"))
        self._save(job)
        self._jobs[job["id"]] = job
        return job

    def end(self, job: VideoJob, **facts: Any) -> None:
        """Ends a job: as failed if `facts` has an error, and otherwise as completed, for which its video must exist."""
        now = time.time()
        job |= {"status": "failed"} if "error" in facts else {"status": "completed", "progress": 100}
        job |= {"completed_at": int(now), "expires_at": int(now + self._kept_s), **facts}
        self._save(job) if job["id"] in self._jobs else self.delete(job)

    def delete(self, job: VideoJob) -> None:
        self._jobs.pop(job["id"], None)
        self.content(job).unlink(missing_ok=True)
        self.content(job).with_suffix(".json").unlink(missing_ok=True)

    def jobs(self) -> dict[str, VideoJob]:
        """The jobs by id, after deleting those that have expired."""
        for job in [x for x in self._jobs.values() if x["expires_at"] is not None and x["expires_at"] <= time.time()]:
            self.delete(job)
        return self._jobs
