"""A mirror on an S3-compatible server, which the tests start on loopback and stop in the middle of an upload."""

import os
import signal
import socket
import threading
import uuid
import warnings

import psutil
import pytest

import pillion
from tests import inside
from tests.harness import in_child
from tests.mirrors import assert_whole, expected, steps_in, train
from tests.waiting import wait_until


class Server:
    """moto's S3. What it holds outlasts a stop."""

    def __init__(self):
        from moto.server import create_backend_app

        self._s3, self.port, self.fails_at = create_backend_app("s3"), 0, None
        self.stopped = threading.Event()
        self.start()

    def start(self):
        from werkzeug.serving import make_server

        self._server = make_server("127.0.0.1", self.port, self._handle, threaded=True)
        self.port, self.fails_at = self._server.server_port, None
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True)
        self._thread.start()
        self.stopped.clear()

    def stop(self):
        self._server.shutdown()
        self._thread.join()
        self.stopped.set()

    def _handle(self, environ, respond):
        if self.fails_at and environ["REQUEST_METHOD"] == "PUT" and self.fails_at(environ["PATH_INFO"]):
            environ["wsgi.input"].read(16)
            self.stop()
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionError
        return self._s3(environ, respond)


@pytest.fixture(scope="module")
def server():
    server = Server()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
            patch.delenv(name)
        server.settings = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.port}",
            "AWS_ACCESS_KEY_ID": "made-up",
            "AWS_SECRET_ACCESS_KEY": "made-up",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "2",  # one retry, with its random delay
            "NO_PROXY": "127.0.0.1",
        }
        for name, value in server.settings.items():
            patch.setenv(name, value)
        yield server
    server.stop()


@pytest.fixture
def s3(server):
    import s3fs

    return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)


@pytest.fixture
def url(s3):
    s3.mkdir(bucket := uuid.uuid4().hex)
    return f"s3://{bucket}/runs/a"


def couriers():
    return [each for each in psutil.Process().children() if "pillion.store.remote.courier" in " ".join(each.cmdline())]


@pytest.mark.usefixtures("only_long")
def test_the_server_goes_down_in_an_upload_training_goes_on_and_the_mirror_catches_up(path, server, s3, url):
    def arrived(step):
        wait_until(lambda: s3.glob(f"{url}/checkpoints/step-{step:08d}-*/manifest.json"))

    def each(run):
        if run.step == 2:
            arrived(2)
            server.fails_at = lambda name: "step-00000004" in name and name.endswith("/other.safetensors")
        if run.step == 4:
            assert server.stopped.wait(120)
        if run.step == 18:
            wait_until(lambda: inside.has_warning_waiting(run) or caught)
        if run.step == 20:
            (courier,) = couriers()
            courier.suspend()  # so that the test sees the mirror as the outage left it
            server.start()
            assert steps_in(url) == [2]
            assert [name.rpartition("/")[2] for name in s3.glob(f"{url}/checkpoints/step-00000004-*/*.safetensors")]
            assert pillion.open(url).load("w")[0] == expected(2)[-1]
            courier.kill()  # and another has to take its place
            arrived(20)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", pillion.PillionWarning)
        train(path, url, 22, each=each)
    assert ["Training goes on" in str(each.message) for each in caught] == [True]
    assert steps_in(url) == [20, 22]
    assert len(s3.ls(f"{url}/checkpoints")) == 2
    assert_whole(url, 22)
    assert couriers() == []


def preempted(settings, path, url):
    def each(run):
        if run.step == 4:
            wait_until(lambda: pillion_has_sent(url))
            for process in (*couriers(), psutil.Process()):  # as SLURM does, to every process of the job
                process.terminate()

    os.environ.update(settings)
    train(path, url, 10, every=100, each=each)


def pillion_has_sent(url):
    import s3fs

    return s3fs.S3FileSystem(use_listings_cache=False).exists(f"{url}/run.json")


def test_a_preempted_job_goes_on_from_an_empty_disk_and_fresh_moves_it_aside(tmp_path, path, server, url):
    outcome = in_child(preempted, server.settings, path, url)
    assert (outcome.code, outcome.warnings) == (128 + signal.SIGTERM, []), outcome.output
    assert (pillion.open(url).status, steps_in(url)) == ("paused", [5])
    assert train(tmp_path / "other", url, 10, resume="must") == expected(10)[-1]
    assert_whole(tmp_path / "other", 10)
    old = pillion.open(url).id
    train(path, url, 2, resume="fresh")
    assert_whole(url, 2)
    assert_whole(f"{url}/old-{old}", 10)


def test_a_bucket_that_does_not_exist_is_no_reason_to_start_over(path, s3):
    with pytest.raises(pillion.PillionError, match=r"bucket does not exist.*does not start"):
        train(path, "s3://misspelt/run", 2)
    assert not path.exists() and not s3.exists("misspelt") and couriers() == []
