"""Acting on images, in each form that clients send them."""

import json

import numpy as np
import pytest
import torch
from looking import ENV, HEIGHT, WIDTH, Look, seeing, view, write_views
from PIL import Image
from robots import ENV as BLIND_ENV

from tokenloom import InputError, evaluate, export, load, rollout, train
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.store import Store
from tokenloom.inference.policy.policy import warm_up

STATE = np.array([0.1, -0.2])
FRAME = view((0.7, 0.6))


def inputs_of(policy):
    """The list to which the images that the network is given are added."""
    seen = []
    policy._sampler.network.vision.register_forward_pre_hook(lambda _, args: seen.append([a.numpy() for a in args[0]]))
    return seen


def given_to_network(run, observation, **options):
    policy = load(run, **options)
    seen = inputs_of(policy)
    policy.act(observation)
    return np.concatenate([each.ravel() for each in seen[0]])


@pytest.fixture(scope="module")
def two_cameras(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    data = write_views(folder / "views.npz", keys=("observation.images.top", "observation.images.wrist"))
    vision = {"history": 2, "rotate": "wrist=180", "channels": "wrist=bgr"}
    train(seeing(folder / "run", data, {"vision": vision, "robot.unfamiliar": "stop", "data.trim_idle": False}))
    return folder / "run"


def test_a_policy_learns_to_go_where_it_sees_the_goal(skilled_run, tmp_path):
    export(skilled_run, tmp_path / "exported")
    policy = load(tmp_path / "exported")
    assert rollout(policy, ENV, episodes=20).score > -0.25

    class Misled:
        cameras, reset = policy.cameras, policy.reset

        def act(self, observation):
            return policy.act(observation | {"pixels": np.roll(observation["pixels"], 1, axis=0)})

    assert rollout(Misled(), ENV, episodes=20).score < -0.5


def test_the_network_gets_the_same_pixels_in_training_and_in_use(two_cameras):
    recorded, policy = np.load(two_cameras.parent / "views.npz"), load(two_cameras)
    dataset = RobotDataset(Store.open(two_cameras / "data"), "train")
    state = dataset.sample(0).observation.states[0]
    episode = int(np.flatnonzero((recorded["state"][:, 0] == state).all(axis=1))[0])
    seen, frame = inputs_of(policy), recorded["observation.images.top"][episode, 0]
    policy.act({"state": state, "images": {"top": frame, "wrist": frame}})
    top, wrist = (dataset[0].features[f"camera{number}"] for number in (0, 1))
    assert np.array_equal(seen[0][0][0], top) and np.array_equal(seen[0][1][0], wrist)
    assert np.array_equal(wrist, top[:, ::-1, ::-1, ::-1])


PADDED = np.pad(FRAME.repeat(2, axis=0).repeat(2, axis=1), [(16, 16), (0, 0), (0, 0)])


@pytest.mark.parametrize(
    "observation",
    [
        {
            "observation.state": torch.tensor(STATE),
            "observation.images.top": torch.tensor(FRAME).permute(2, 0, 1) / 255,
        },
        {"observation.state": STATE[None], "observation.images.top": FRAME.transpose(2, 0, 1)[None] / 255},
        {"agent_pos": STATE, "pixels": FRAME},
        {"agent_pos": STATE, "pixels": {"top": FRAME.astype(np.float32)}},
        {"state": STATE, "images": {"top": PADDED.transpose(2, 0, 1)}, "prompt": ""},
        {"observation/state": STATE, "observation/image": PADDED},
        {"state": STATE, "top_rgb": FRAME.repeat(3, axis=0).repeat(3, axis=1).tolist()},
        {"state": STATE, "images": {"cam_top": FRAME + 0.25}},
        {"state": STATE, "images": {"top": Image.fromarray(FRAME)}},
        {"state": STATE, "images": {"top": np.pad(FRAME, [(0, 0), (0, 0), (0, 1)])}},
    ],
)
def test_every_clients_form_of_an_image_gives_the_same_pixels(skilled_run, observation, caplog):
    expected = given_to_network(skilled_run, {"state": STATE, "images": {"images/top": FRAME}})
    assert np.array_equal(given_to_network(skilled_run, observation), expected) and "stretched" not in caplog.text


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (STATE, "has no images, and the policy needs the camera 'images/top'"),
        ({"state": STATE, "images": {"top": None}}, "has no images"),
        ({"state": STATE, "images": {"wrist": FRAME}}, "--cameras images/top=KEY"),
        ({"state": STATE, "image": FRAME, "wrist_image": FRAME}, "--cameras images/top=KEY"),
        ({"images": {"top": FRAME}}, "has no state"),
        ({"state": STATE, "images": {"top": FRAME / 127.5 - 1}}, "values from -0.7647 to 0.8824"),
        ({"state": STATE, "images": {"top": FRAME * np.nan}}, "values from nan"),
        ({"state": STATE, "images": {"top": FRAME.astype(np.uint16) * 200}}, "from 0 to 255"),
        ({"state": STATE, "images": {"top": FRAME[..., :2]}}, r"must be \(H, W, 3\)"),
        ({"state": STATE, "images": {"top": FRAME[:0]}}, r"must be \(H, W, 3\)"),
        ({"state": [STATE] * 2, "images": {"top": FRAME}}, r"must be \(2, H, W, 3\)"),
        ({"state": STATE, "images": {"top": np.broadcast_to(0.5, (90_000, 90_000, 3))}}, "8,192 pixels at most"),
    ],
)
def test_a_missing_or_wrong_image_raises(skilled_run, observation, message):
    with pytest.raises(InputError, match=message):
        load(skilled_run).act(observation)


def test_keys_can_be_mapped_and_images_may_come_corrected(two_cameras, caplog):
    other = view((-0.5, 0.2))
    expected = given_to_network(two_cameras, {"state": STATE, "images": {"top": FRAME, "wrist": other}})
    renamed = {"state": STATE, "top": FRAME, "hand": other[::-1, ::-1, ::-1], "spare": FRAME}
    with pytest.raises(InputError, match=r"needs the camera 'observation\.images\.wrist'"):
        given_to_network(two_cameras, renamed)
    given = given_to_network(two_cameras, renamed, cameras={"wrist": "hand"}, corrected_images=True)
    assert np.array_equal(given, expected) and "not trained on the images 'spare'" in caplog.text
    with pytest.raises(InputError, match="has no camera 'hand'"):
        load(two_cameras, cameras={"hand": "wrist"})
    with pytest.raises(InputError, match="needs the camera"):
        load(two_cameras).act({"state": STATE, "pixels": FRAME})


def test_the_history_holds_the_last_frames_of_this_episode(two_cameras):
    policy = load(two_cameras, limits={"unfamiliar": "warn"})
    seen, state = inputs_of(policy), STATE

    def grey(level):
        frame = np.full((HEIGHT, WIDTH, 3), level, np.uint8)
        return {"state": state, "images": {"top": frame, "wrist": frame}}

    for level in range(100, 104):
        state = policy.act(grey(level))
    policy.plan(grey(110), executed=3)  # The frames in between were not observed.
    policy.reset()
    policy.act(grey(120))
    assert [each[0][0, :, 0, 0, 0].tolist() for each in seen] == [[100, 100], [102, 103], [110, 110], [120, 120]]


def test_a_black_or_stretched_image_is_reported(two_cameras, skilled_run, caplog):
    with pytest.raises(InputError, match=r"images\.wrist' is black"):
        load(two_cameras).act({"state": STATE, "images": {"top": FRAME, "wrist": 0 * FRAME}})
    policy = load(skilled_run)
    caplog.clear()
    warm_up(policy)
    assert not caplog.text
    for _ in range(2):
        policy.act({"state": STATE, "pixels": view((0, 0), 64, 64)})
    policy.act({"state": STATE, "pixels": 0 * FRAME})
    assert caplog.text.count("is stretched") == 1 and policy.interventions["black_image"] == 1
    policy.act({"state": STATE, "pixels": FRAME % 8 + 1})  # A covered sensor still has noise.
    assert policy.interventions["black_image"] == 2


def test_a_black_image_that_ends_an_episode_is_not_reported(skilled_run, monkeypatch):
    step = Look.step

    def step_into_the_dark(env, action):
        observation, reward, _, truncated, info = step(env, action)
        ends = env.np_random_seed == 0
        return observation | {"pixels": 0 * FRAME} if ends else observation, reward, ends, truncated, info

    monkeypatch.setattr(Look, "step", step_into_the_dark)
    policy = load(skilled_run)
    rollout(policy, ENV, episodes=2)
    assert not policy.interventions["black_image"]
    policy.act({"state": [STATE, STATE], "pixels": np.array([0 * FRAME, FRAME])})
    assert policy.interventions["black_image"] == 1
    policy.act({"state": [STATE, STATE], "pixels": np.array([0 * FRAME, 0 * FRAME])})
    assert policy.interventions["black_image"] == 3


def test_consensus_samples_share_one_pass_of_the_encoder(skilled_run):
    policy = load(skilled_run, samples=4, temperature=0.5)
    seen, frames = inputs_of(policy), np.array([view((0.9, 0)), view((-0.9, 0))])
    chunks = policy.plan({"state": np.zeros((2, 2)), "pixels": frames})
    assert [len(each[0]) for each in seen] == [2] and chunks[0, -1, 0] > 0.3 and chunks[1, -1, 0] < -0.3


def test_the_rollout_command_takes_images(skilled_run, command):
    flags = "--episodes", 2, "--json"
    status, out, _ = command("rollout", skilled_run, "--env", ENV, "--cameras", "top=pixels", *flags)
    assert status == 0 and json.loads(out)["score"] > -0.3
    assert "under the key 'hand'" in command("rollout", skilled_run, "--env", ENV, "--cameras", "top=hand", *flags)[2]
    assert "gives no images" in command("rollout", skilled_run, "--env", BLIND_ENV, *flags)[2]


def test_a_policy_may_have_no_state(tmp_path, caplog):
    recorded = dict(np.load(write_views(tmp_path / "views.npz")))
    np.savez(tmp_path / "views.npz", action=recorded["action"], image=recorded["images/top"])
    train(seeing(tmp_path / "run", tmp_path / "views.npz"))
    policy = load(tmp_path / "run")
    policy.reset(command=STATE)
    assert policy.act({"images": {"image": FRAME}}).shape == policy.act(FRAME).shape == (2,)
    assert "blindly" not in caplog.text


def test_corrections_are_announced_and_can_be_skipped_in_evaluation(two_cameras, tmp_path, caplog, command):
    load(two_cameras, corrected_images=False)
    assert "--corrected-images" not in caplog.text
    load(two_cameras)
    assert "wrist is rotated by 180° and read as BGR. If your images" in caplog.text
    assert (
        "48x64, rotated by 180°, read as BGR, seen at 24x32"
        in json.loads(command("inspect", two_cameras, "--json")[1])["cameras"][1]
    )
    data, key = two_cameras.parent / "views.npz", "observation.images.wrist"
    recorded = dict(np.load(data))
    np.savez(tmp_path / "upright.npz", **recorded | {key: recorded[key][:, :, ::-1, ::-1, ::-1]})
    losses = [evaluate(two_cameras, tmp_path / "upright.npz", corrected_images=each).loss for each in (True, False)]
    assert losses[0] == evaluate(two_cameras, data).loss != losses[1]


def test_a_flag_for_cameras_may_not_be_repeated(views, command):
    status, _, error = command("data", "show", "--data.path", views, "--vision.rotate", "a=90", "--vision.rotate=b=90")
    assert status == 2 and "--vision.rotate is given twice" in error


def test_the_compiled_step_gives_the_logits_of_the_network(skilled_run):
    observation = {"state": np.array([STATE, -STATE]), "images": {"top": np.array([FRAME, view((-0.5, 0.1))])}}
    logits = {}
    for max_tokens in (0, 48):
        policy, logits[max_tokens] = load(skilled_run), []
        sampler, forwards = policy._sampler, []
        sampler._cpu_step.max_tokens = max_tokens
        sampler.network.register_forward_hook(lambda *_, forwards=forwards: forwards.append(1))

        def record(*arguments, compute=sampler.logits, kept=logits[max_tokens]):
            scores, cache = compute(*arguments)
            kept.append(scores.copy())
            return scores, cache

        sampler.logits = record
        policy.reset(seed=0)
        policy.plan(observation)
        assert bool(forwards) == (max_tokens == 0)
    assert len(logits[0]) > 2 and np.allclose(logits[0], logits[48], atol=1e-4, rtol=0)
