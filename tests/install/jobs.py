"""What a user does with an installed tokenloom, through its command and its public names only.

check.py runs this file in each new environment. There are two main jobs, and one job named after each extra.
"""

import contextlib
import importlib.resources
import json
import os
import re
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
TINY = ["--model.layers", "1", "--model.width", "32", "--train.steps", "10", "--device", "cpu"]
FRENCH = "Le café était très animé.\n“À bientôt”, dit-elle.\n"


def tokenloom(*arguments, status=0):
    """Run the installed command, and check its exit status."""
    command = ["tokenloom", *map(str, arguments)]
    print(" ", *command, flush=True)
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == status, f"The exit status was {result.returncode}.\n{result.stdout}{result.stderr}"
    return result


def train(data, out, *flags, workers=1):
    tokenloom("train", "--data.path", data, "--out", out, "--workers", workers, *TINY, *flags)
    return Path(out)


def corpus():
    if data := os.environ.get("TOKENLOOM_DATA"):
        return Path(data, "text/shakespeare.txt")
    subprocess.run([sys.executable, EXAMPLES / "python_manual.py", "manual.jsonl"], check=True)
    return Path("manual.jsonl")


def walks(width=2):
    """Eight random walks of 21 frames. A walk less its last frame is the states, and less its first the actions."""
    return np.random.default_rng(0).normal(0, 0.02, (8, 21, width)).cumsum(axis=1)


def write_episodes(state_width=2, action_width=2):
    path = Path("episodes.jsonl")
    with path.open("w") as file:
        for walk in walks(state_width):
            episode = {"state": walk[:-1].tolist(), "action": walk[1:, :action_width].tolist()}
            print(json.dumps(episode), file=file)
    return path


def text():
    """Train on two workers and generate. The rest of the job reaches the core dependencies that those two do not."""
    import pyarrow
    import pyarrow.ipc
    import pyarrow.parquet

    assert tokenloom("--version").stdout.startswith("tokenloom ")
    assert (importlib.resources.files("tokenloom") / "py.typed").is_file()
    run = train(corpus(), "text-run", "--train.batch-size", 8, "--train.micro-batch-size", 4, workers=2)
    generate = "generate", run, "--prompt", "It was", "--max-tokens", 20, "--seed", 0
    written = tokenloom(*generate).stdout
    assert written.strip(), "The model wrote nothing."
    assert tokenloom(*generate).stdout == written  # This time the compiled decoding step comes from numba's cache.

    tokenloom("export", run, "exported")
    assert Path("exported/model.safetensors").is_file()
    tokenloom("report", run, "--out", "report.html")
    assert "text-run" in Path("report.html").read_text(encoding="utf-8")
    assert "[serve]" in tokenloom("serve", run, "--port", 0, status=2).stderr

    chats = pyarrow.table({"prompt": ["Who is there?"], "completion": ["Only me."]})
    with pyarrow.ipc.new_stream("chats.arrow", chats.schema) as file:
        file.write_table(chats)
    shown = tokenloom(
        "data", "show", "--data.path", "chats.arrow", "--tokenizer.path", "exported", "--html", "data.html"
    ).stdout
    assert "[[Only me.<|endoftext|>]]" in shown and "Only me." in Path("data.html").read_text(encoding="utf-8")

    Path("mixed").mkdir()
    Path("mixed/legacy.txt").write_text(FRENCH * 50, encoding="cp1252")
    Path("mixed/array.json").write_text(json.dumps([{"text": "α is in an array."}] * 50))
    pyarrow.parquet.write_table(pyarrow.table({"text": ["β is in a table."] * 50}), "mixed/table.parquet")
    run = train("mixed", "mixed-run", "--tokenizer.kind", "char", "--model.context", 16)
    vocabulary = json.loads(next(run.glob("checkpoints/*/model/tokenizer.json")).read_bytes())["model"]["vocab"]
    assert {"é", "α", "β"} <= set(vocabulary), "A file was not read as it was written."


def policy():
    """Train a policy that moves and turns an end effector, and act with it."""
    from tokenloom import load

    run = train(write_episodes(6, 6), "policy-run", "--robot.space", "eef_absolute")
    trained = load(run)
    trained.reset(seed=0, command=np.zeros(6))
    state = np.zeros(6)
    for _ in range(20):
        state = trained.act(state)
        assert state.shape == (6,) and np.isfinite(state).all()


def robot():
    """Read HDF5 and both versions of zarr."""
    import h5py
    import zarr

    from tokenloom.actions import read_episodes

    states, actions = walks()[:, :-1], walks()[:, 1:]
    with h5py.File("demos.hdf5", "w") as file:
        for number in range(len(actions)):
            file[f"data/demo_{number}/states"] = states[number]
            file[f"data/demo_{number}/actions"] = actions[number]
    for version in (2, 3):
        group = zarr.open_group(f"v{version}.zarr", mode="w", zarr_format=version)
        group["data/state"] = np.concatenate(states)
        group["data/action"] = np.concatenate(actions)
        group["meta/episode_ends"] = np.cumsum([len(episode) for episode in actions])

    for path in ("demos.hdf5", "v2.zarr", "v3.zarr"):
        np.testing.assert_array_equal([episode.actions for episode in read_episodes(path)], actions)


def write_frames():
    """Episodes with raw frames, which take no extra to read."""
    frames = np.random.default_rng(0).integers(0, 256, (8, 20, 32, 32, 3), np.uint8)
    np.savez("frames.npz", state=walks()[:, :-1], action=walks()[:, 1:], image=frames)
    return "frames.npz"


def act_on_frame(run, camera):
    from tokenloom import load

    action = load(run).act({"state": np.zeros(2), "images": {camera: np.full((48, 48, 3), 99, np.uint8)}})
    assert action.shape == (2,) and np.isfinite(action).all()


def cameras():
    """Train on a video that a JSON episode names, show its frames, and act on one."""
    import av

    Path("filmed").mkdir(exist_ok=True)
    walk = walks()[0]
    with av.open("filmed/top.mp4", "w") as video:
        stream = video.add_stream("mpeg4", rate=10, width=32, height=32)
        for number in range(20):
            video.mux(
                stream.encode(av.VideoFrame.from_ndarray(np.full((32, 32, 3), 50 + 9 * number, np.uint8), "rgb24"))
            )
        video.mux(stream.encode())
    episode = {"state": walk[:-1].tolist(), "action": walk[1:].tolist(), "videos": [{"video_path": "top.mp4"}]}
    Path("filmed/episode.json").write_text(json.dumps(episode))
    # One short episode cannot show which state column follows which action.
    run = train("filmed", "camera-run", "--data.cameras", "all", "--robot.anchor", "0", "1")
    tokenloom("data", "show", run, "--html", "frames.html")
    assert "data:image/png" in Path("frames.html").read_text(encoding="utf-8")
    act_on_frame(run, "videos.0")


def transformers():
    """Tune a pretrained image encoder."""
    from transformers import ResNetConfig, ResNetModel

    ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1])).save_pretrained("resnet")
    act_on_frame(train(write_frames(), "resnet-run", "--data.cameras", "all", "--vision.encoder", "resnet"), "image")


def harness():
    """Run a local task of lm-evaluation-harness."""
    Path("quiz.jsonl").write_text(json.dumps({"question": "the", "choices": ["cat", "dog"], "answer": 0}))
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "quiz.jsonl"}}}
    task |= {"test_split": "test", "output_type": "multiple_choice"}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    Path("quiz.yaml").write_text(json.dumps(task))
    assert "acc_norm" in tokenloom("eval", train(corpus(), "harness-run"), "--tasks", "quiz.yaml").stdout


def gguf():
    """Export a model for llama.cpp and Ollama, and read the file back."""
    from gguf import GGUFReader

    tokenloom("export", train(corpus(), "gguf-run"), "model.gguf", "--format", "gguf", "--dtype", "q8_0")
    assert "Q8_0" in {tensor.tensor_type.name for tensor in GGUFReader("model.gguf").tensors}
    assert "TEMPLATE" in Path("model.Modelfile").read_text(encoding="utf-8")


def plot():
    """Draw true against decoded motion."""
    episodes = write_episodes()
    tokenloom("codec", "fit", episodes, "--out", "codec")
    tokenloom("codec", "report", "codec", episodes, "--plot", "motion.png")
    assert Path("motion.png").read_bytes().startswith(b"\x89PNG")


def sim():
    """Run a policy in PushT and film it, and run another in Meta-World, which cannot render without a screen."""
    short = "--episodes", 1, "--max-steps", 10, "--json"
    run = train(write_episodes(5, 2), "pusht-run")
    result = tokenloom("rollout", run, "--env", "gym_pusht/PushT-v0", "--command", 0, 0, "--video", "pusht.gif", *short)
    assert len(json.loads(result.stdout)["scores"]) == 1
    assert Path("pusht.gif").read_bytes().startswith(b"GIF")

    run = train(write_episodes(39, 4), "metaworld-run")
    options = json.dumps({"env_name": "pick-place-v3", "num_goals": 1})
    result = tokenloom("rollout", run, "--env", "Meta-World/MT1", "--options", options, "--command", 0, 0, 0, 0, *short)
    assert len(json.loads(result.stdout)["scores"]) == 1


@contextlib.contextmanager
def serving(run):
    """Start a server on a free port, and give its URL."""
    print("  tokenloom serve", run, flush=True)
    with subprocess.Popen(["tokenloom", "serve", run, "--port", "0"], stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if url := re.search(r"\w+://127\.0\.0\.1:\S+", line):
                    break
                print(line, end="")
            else:
                raise AssertionError("The server ended before it listened.")
            yield url[0]
        finally:
            server.terminate()
            print(server.stderr.read(), end="")
    assert server.returncode == 0


def serve():
    """Ask for a completion over HTTP, whole and streamed, and for actions over a WebSocket."""
    import msgpack
    from websockets.sync.client import connect

    os.environ["no_proxy"] = "127.0.0.1"

    def complete(url, **fields):
        body = json.dumps({"model": "any", "prompt": "It was", "max_tokens": 5, "seed": 0, **fields}).encode()
        request = urllib.request.Request(f"{url}/completions", body, {"Content-Type": "application/json"})
        with urllib.request.urlopen(request, timeout=120) as response:
            return response.read().decode()

    with serving(train(corpus(), "served-text")) as url:
        assert json.loads(complete(url))["usage"]["completion_tokens"] > 0
        assert complete(url, stream=True).rstrip().endswith("data: [DONE]")

    with serving(train(write_episodes(), "served-policy")) as url, connect(url, open_timeout=120) as socket:
        metadata = msgpack.unpackb(socket.recv(120))
        socket.send(msgpack.packb({"state": [0.0, 0.0], "command": [0.0, 0.0]}))
        answer = msgpack.unpackb(socket.recv(120))
        assert answer["actions"][b"shape"] == [metadata["action_horizon"], 2]


def track():
    """Log to both trackers and look at what they wrote, since a tracker that fails only warns."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(corpus(), "tracked-run", "--tracking.tensorboard", "true", "--tracking.wandb", "offline")
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 11))
    (log,) = run.glob("wandb/offline-run-*/*.wandb")
    assert b"val_loss" in log.read_bytes()


def s3():
    """Mirror a run to an S3 server on loopback, and go on from there in a new folder."""
    # The server is no part of the extra, and its requirements must not change the versions that are being checked.
    subprocess.run([sys.executable, "-m", "venv", "s3-server"], check=True)
    subprocess.run(["s3-server/bin/pip", "install", "--quiet", "moto[s3]", "flask", "flask-cors"], check=True)
    command = ["s3-server/bin/moto_server", "--host", "127.0.0.1", "--port", "0"]
    with Path("s3.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while not (url := re.search(r"http://127\.0\.0\.1:\d+\s", Path("s3.log").read_text())):
                assert server.poll() is None, "The server ended before it listened."
                time.sleep(0.1)
            for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
                del os.environ[name]
            os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy", no_proxy="127.0.0.1")
            os.environ.update(AWS_ENDPOINT_URL=url[0].strip(), AWS_EC2_METADATA_DISABLED="true")
            urllib.request.urlopen(urllib.request.Request(f"{url[0].strip()}/bucket", method="PUT"), timeout=60).close()
            mirror = "--checkpoint.mirror", "s3://bucket/run"
            train(corpus(), "mirrored-run", *mirror, "--stop-at", 4)
            assert "Resuming from step 4" in tokenloom("train", "--out", "restored-run", "--workers", 1, *mirror).stderr
            assert "At step 10" in tokenloom("download", mirror[1], "downloaded-run").stdout
        finally:
            server.terminate()


JOBS = {job.__name__: job for job in (text, policy, robot, cameras, transformers, gguf, plot, sim, serve, track, s3)}
JOBS["eval"] = harness

if __name__ == "__main__":
    for name in sys.argv[1:]:
        if name not in JOBS:
            sys.exit(f"There is no job for {name!r}. Add one to {__file__}.")
        JOBS[name]()
