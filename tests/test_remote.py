"""Stores on servers that these tests start on loopback."""
# ruff: noqa: F811

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest
import zarr
from format_files import noise
from scipy import ndimage
from servers import bucket, s3_endpoint  # noqa: F401 (fixtures)

import volproc
from volproc import VolprocError
from volproc.engine.lease import Lease
from volproc.io.location import Location

VALUES = noise(4, 140, 150)
LABELS = ndimage.label(VALUES > 118, np.ones((3, 3, 3)))[0]


@pytest.fixture(params=["with ranges", "without ranges"])
def web(request, tmp_path):
    from werkzeug import Request, serving, utils

    @Request.application
    def with_ranges(asked):
        return utils.send_from_directory(tmp_path, asked.path[1:], asked.environ)

    if request.param == "with ranges":
        server = serving.make_server("127.0.0.1", 0, with_ranges, threaded=True)
    else:
        handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
        server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("ngff", ["0.4", "0.5"])
def test_s3_as_destination_and_source(bucket, tmp_path, ngff):
    url = f"s3://{bucket.name}/my data/a.ome.zarr"
    volproc.ingest(VALUES, url, ngff=ngff)
    assert volproc.label(url, threshold=118).count == LABELS.max()
    for item in bucket.objects.all():
        (tmp_path / item.key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / item.key).write_bytes(item.get()["Body"].read())
    copy = zarr.open_group(tmp_path / "my data/a.ome.zarr", mode="r")
    np.testing.assert_array_equal(copy["0"], VALUES)
    np.testing.assert_array_equal(copy["labels/objects/0"], LABELS)
    apart = volproc.label(url, tmp_path / "apart.zarr", threshold=118)
    np.testing.assert_array_equal(apart.labels, LABELS)
    np.testing.assert_array_equal(apart.image, VALUES)


def test_a_prefix_of_stores_is_a_collection(bucket, tmp_path):
    for name in ("a/10", "a/9"):
        volproc.ingest(VALUES[:, :20, :20], f"s3://{bucket.name}/{name}.ome.zarr")
    total = volproc.label(f"s3://{bucket.name}", threshold=118).count
    volproc.export(f"s3://{bucket.name}/a", tmp_path / "all.csv")
    assert (
        pd.read_csv(tmp_path / "all.csv")["source"].tolist()
        == np.repeat([9, 10], total // 2).tolist()
    )


def test_a_second_run_cannot_take_a_lease_on_s3(bucket):
    file = Location.of(f"s3://{bucket.name}/store/volproc/a/lease.json")
    with Lease(file) as fence:
        assert not file.swap(None, b"another claim")
        with pytest.raises(volproc.VolprocError, match="Another run"), Lease(file):
            pass
        fence.check()
    assert file.read() is None


def test_a_missing_bucket_or_store_is_named(bucket):
    with pytest.raises(VolprocError, match=r"nothing\.zarr"):
        volproc.info(f"s3://{bucket.name}/nothing.zarr")
    with pytest.raises(VolprocError, match="no-such-bucket"):
        volproc.ingest(VALUES, "s3://no-such-bucket/a.zarr")


@pytest.mark.parametrize("ngff", ["0.4", "0.5"])
def test_http_as_source(web, tmp_path, ngff):
    volproc.ingest(VALUES, tmp_path / "my a.zarr", ngff=ngff)
    for url in (f"{web}/my%20a.zarr", f"{web}/my a.zarr/"):
        np.testing.assert_array_equal(volproc.open(url)[1:3, 5:9], VALUES[1:3, 5:9])
    np.testing.assert_array_equal(volproc.label(url, tmp_path / "b", threshold=118).labels, LABELS)
    with pytest.raises(VolprocError, match="read-only"):
        volproc.label(url)
    with pytest.raises(VolprocError, match="no Zarr store"):
        volproc.info(f"{web}/absent.zarr")
