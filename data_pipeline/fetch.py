"""Download a corpus from its publisher, at a pinned commit, and verify every file.

Not pooch: it checks only plain file hashes, and our pins are git blob ids, in one case of the joined dialogues.
"""

import hashlib
import io
import json
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import httpx

from pangu_dialogue.console import ProgressBar
from pangu_dialogue.data_pipeline.readers.layouts.roles import role_of
from pangu_dialogue.data_pipeline.readers.limits import MAX_RECORD_CHARS
from pangu_dialogue.data_pipeline.records import FETCH_MANIFEST
from pangu_dialogue.errors import CorpusError, first_line
from pangu_dialogue.folders import FolderKind

_MAX_FILE_BYTES = 2**30
FETCHED = FolderKind("fetched corpus", FETCH_MANIFEST)
_ATTEMPTS = 3
_DIALOGUE_FILE = re.compile(r"[^/]+/data/\d+\.json")


@dataclass(frozen=True)
class PublishedCorpus:
    """`blob_ids` maps each file's path under `base_url` to its git blob id.

    A corpus with a file for each dialogue comes as one `archive`. These are joined into one JSON Lines file,
    and the blob id is that of the result.
    """

    base_url: str
    credit: str
    blob_ids: Mapping[str, str]
    archive: str | None = None


PUBLISHED = {
    "kdconv": PublishedCorpus(
        base_url="https://raw.githubusercontent.com/thu-coai/KdConv/653db76432de09a004ba708a68f8bbd5500e6bec/data",
        credit="KdConv, published by thu-coai under Apache-2.0",
        blob_ids={
            "film/train.json": "98674bde290888e9bb9246054fe1bf4596f660b0",
            "film/dev.json": "86ddffa7da07c0e9dcd256a25747e44c0d46580a",
            "film/test.json": "2c7ae53a7506c4555a57bc6a6dbec016b33e7072",
            "film/kb_film.json": "0fc0b2e979b026cacb3c9ba59b5806a1c206df58",
            "music/train.json": "6e341552529eb3003746c484ea1f30ca9d4070b3",
            "music/dev.json": "72c2ebd51f38c06d81128b4cffee5f0a39d94b3b",
            "music/test.json": "ac81a2679a1d902428ef768d0de576a8488f5d64",
            "music/kb_music.json": "60168c3fd8a833165daa50c7f461d6f1d59e4938",
            "travel/train.json": "4ba46df59e88f300d0d6d71664c77a49e8461264",
            "travel/dev.json": "16cffe673b72c94b3272fcef0a27c81e6dca71b2",
            "travel/test.json": "47b0df6de215abda654d22cafbc89c2dba611d93",
            "travel/kb_travel.json": "d7756fa0d63ee30dac6b4952a28bdf8f67f3236a",
        },
    ),
    "smile": PublishedCorpus(
        base_url="https://codeload.github.com/qiuhuachuan/smile/zip",
        credit="SmileChat, published by Huachuan Qiu and others under CC0",
        blob_ids={"smile.jsonl": "483c1f7e33faa315268762e69de1b33505e3d822"},
        archive="9f8afc0b",
    ),
    "crosswoz": PublishedCorpus(
        base_url="https://raw.githubusercontent.com/thu-coai/CrossWOZ/df82c9fd/data/crosswoz",
        credit="CrossWOZ's valid and test splits, published by thu-coai under Apache-2.0",
        blob_ids={
            "val.json.zip": "6de13a813f308802dab90d851132a17bc5064a73",
            "test.json.zip": "5408e20adcc61347533b5ab1fa9ca4e65f269743",
        },
    ),
    "xpersona": PublishedCorpus(
        base_url="https://raw.githubusercontent.com/HLTCHKUST/Xpersona/1da049a1/dataset",
        credit="XPersona's Chinese valid and test splits, published by HLTCHKUST under the MIT licence",
        blob_ids={
            "Zh_persona_split_valid_human_annotated.json": "0f699f7ae96636e9fdcd52c6e6e28fa7924244b7",
            "Zh_persona_split_test_human_annotated.json": "6830abf680f6f423103ce960915d3eaa42699546",
        },
    ),
}


def published_corpus(name: str) -> PublishedCorpus:
    if name not in PUBLISHED:
        raise CorpusError(
            f"{name}: only {', '.join(PUBLISHED)} can be fetched. "
            "Get other corpora from their publishers, and give their files to `data clean`."
        )
    return PUBLISHED[name]


def git_blob_id(content: bytes) -> str:
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()


def fetch(corpus: PublishedCorpus, out: Path, *, mirror: str | None = None, overwrite: bool = False) -> None:
    """Files that `out` already holds intact are not downloaded again."""
    with (
        FETCHED.create(out, dict(corpus.blob_ids), overwrite=overwrite) as staging,
        httpx.Client(base_url=mirror or corpus.base_url, follow_redirects=True, timeout=60) as client,
        ProgressBar("Downloading", len(corpus.blob_ids), "files") as progress,
    ):
        for name, blob_id in corpus.blob_ids.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            if (out / name).is_file() and git_blob_id((out / name).read_bytes()) == blob_id:
                shutil.copyfile(out / name, staging / name)
            else:
                (staging / name).write_bytes(_download(client, corpus.archive or name, blob_id, bool(corpus.archive)))
            progress.advance()
        FETCHED.write_manifest(
            staging, {"credit": corpus.credit, "url": corpus.base_url, "files": dict(corpus.blob_ids)}
        )


def as_lines(dialogues: Iterable[list[dict[str, str]]]) -> bytes:
    """JSON Lines in the `messages` layout. The lines are sorted, so that the result is the same in any order."""
    records = (
        {
            "messages": [
                {"role": role_of(message["role"]), "content": message["content"].strip()} for message in messages
            ]
        }
        for messages in dialogues
    )
    return b"".join(sorted(f"{json.dumps(record, ensure_ascii=False)}\n".encode() for record in records))


def _join_dialogues(content: bytes) -> bytes:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        names = list(filter(_DIALOGUE_FILE.fullmatch, archive.namelist()))
        with ProgressBar("Joining", len(names), "dialogues") as progress:
            return as_lines(json.loads(archive.open(name).read(MAX_RECORD_CHARS)) for name in progress.counting(names))


def _download(client: httpx.Client, name: str, blob_id: str, is_archive: bool) -> bytes:
    for _ in range(_ATTEMPTS):
        try:
            content = _join_dialogues(_get(client, name)) if is_archive else _get(client, name)
        except httpx.HTTPStatusError as error:
            cause = f"the server answered {error.response.status_code}"
        except httpx.HTTPError as error:
            cause = first_line(error)
        except (zipfile.BadZipFile, zlib.error, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"it is not the publisher's archive ({first_line(error)})"
        else:
            if (found := git_blob_id(content)) == blob_id:
                return content
            cause = f"its git blob id is {found}, not the pinned {blob_id}"
    raise CorpusError(f"{client.base_url}{name}: {cause}. Check the connection, or name another server with --mirror.")


def _get(client: httpx.Client, name: str) -> bytes:
    content = bytearray()
    with client.stream("GET", name) as response:
        for chunk in response.raise_for_status().iter_bytes():
            content += chunk
            if len(content) > _MAX_FILE_BYTES:
                raise CorpusError(
                    f"{response.url}: it is over {_MAX_FILE_BYTES >> 20} MiB, so not the file. Check --mirror."
                )
    return bytes(content)
