"""Training with cameras: exactness, augmentation, pretrained encoders, fine-tuning and mixtures."""

import os
import shutil

import numpy as np
import pytest
import torch
import transformers
from helpers import ROOT, metrics, outcome, saved_steps
from looking import ENV, seeing, view, write_views
from processes import family, kill, running, steps_logged, wait_until
from robots import tiny_policy
from safetensors.torch import load_file

from tokenloom import InputError, evaluate, load, train
from tokenloom.core.toml import to_toml
from tokenloom.data.robot.cameras.choice import choose_keys
from tokenloom.data.robot.dataset import RobotDataset
from tokenloom.data.store import Store
from tokenloom.models.vision import SpatialSoftmax

OBSERVATION = {"state": np.zeros(2), "pixels": view((0.5, 0.5))}
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "patch_size": 7}
ENCODERS = {
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    ),
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VIT)),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(intermediate_size=16, **VIT)),
    "clip": lambda: transformers.CLIPModel(
        transformers.CLIPConfig(vision_config=VIT, text_config={"hidden_size": 16, "num_hidden_layers": 1})
    ),
}


def backbone_of(run):
    return load(run)._sampler.network.vision.backbones[0].model.state_dict()


@pytest.mark.slow
def test_the_bytes_are_the_same_on_any_number_of_workers_and_after_a_kill(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)  # The environment is there.
    data = write_views(tmp_path / "views.npz", keys=("top", "wrist"))
    changes = {"train.steps": 40, "checkpoint.every": 2, "validation.every": 20, "vision.history": 2}
    changes |= {"vision.state_dropout": 0.3, "rollout": {"env": ENV, "episodes": 2, "max_steps": 3}}
    changes |= {"rollout.cameras": ["top=pixels", "wrist=pixels"]}
    train(seeing(tmp_path / "whole", data, changes))
    run = tmp_path / "killed"
    (tmp_path / "a.toml").write_text(to_toml(seeing(run, data, changes | {"workers": 3})))
    with running(tmp_path / "log", "train", tmp_path / "a.toml") as process:
        wait_until(lambda: steps_logged(run) >= 9)
        kill(family(process))
    assert 0 < max(saved_steps(run)) < 30
    train(seeing(run, data, changes | {"workers": 2, "stop_at": 34}))
    train(seeing(run, data, changes | {"loader.workers": 1}))
    assert outcome(run) == outcome(tmp_path / "whole")


def test_colour_jitter_is_only_for_training_and_keeps_a_history_alike(skilled_run):
    encoder, frames = load(skilled_run)._sampler.network.vision, torch.tensor(view((0, 0))).expand(64, 2, -1, -1, -1)
    encoder.jitter = 0.2
    plain = encoder._normalized(frames)
    assert torch.allclose(plain[0].permute(1, 2, 0), (frames[0, 0] / 255 - 0.5) / 0.25, atol=1e-6)
    jittered = encoder.train()._normalized(frames)
    assert torch.equal(jittered[::2], jittered[1::2]) and len(jittered[::2, 0, 0, 0].unique()) == 64
    assert 0.05 < (jittered - plain).abs().mean() < 0.3


def test_each_augmentation_setting_reaches_training(views, tmp_path):
    plain = {"train.steps": 2, "vision": {"jitter": 0.0, "state_dropout": 0.0}}
    losses = set()
    for number, changes in enumerate([{}, {"vision.jitter": 0.5}, {"vision.state_dropout": 0.5}]):
        train(seeing(tmp_path / str(number), views, plain).override(changes))
        losses.add(metrics(tmp_path / str(number))[-1]["loss"])
    assert len(losses) == 3


def test_state_dropout_hides_every_trace_of_the_pose(skilled_run):
    store = Store.open(skilled_run / "data")
    shown, hidden = (RobotDataset(store, "train", 0.0, share).take(range(0, 300, 10)) for share in (0.0, 1.0))
    for name in ("observations", "cursors"):  # Each of these examples begins an episode, from rest.
        assert len({example.features[name][0].tobytes() for example in shown}) == 30
        assert len({example.features[name][0].tobytes() for example in hidden}) == 1
    assert (
        len({example.features["camera0"].tobytes() for example in RobotDataset(store, "train", 0.0).take([0] * 60)})
        == 9
    )


def test_a_keypoint_is_the_place_of_its_peak():
    pool, features = SpatialSoftmax(1, 1), torch.zeros(1, 1, 3, 5)
    torch.nn.init.ones_(pool.heat.weight)
    features[0, 0, 0, 3] = 50
    assert torch.allclose(pool(features), torch.tensor([[-1.0, 0.5]]))


@pytest.mark.parametrize("kind", ENCODERS)
def test_a_pretrained_encoder_is_tuned_gently_and_stored_whole(kind, views, tmp_path):
    original = ENCODERS[kind]()
    original.save_pretrained(tmp_path / "encoder")
    changes = {"vision.encoder": str(tmp_path / "encoder"), "vision.size": 40, "optimizer.lr": 0.01}
    train(seeing(tmp_path / "run", views, changes | {"stop_at": 4}))
    shutil.rmtree(tmp_path / "encoder")
    train(seeing(tmp_path / "run", views, changes))
    assert np.isfinite(load(tmp_path / "run").act(OBSERVATION)).all()
    tuned = backbone_of(tmp_path / "run")
    before = getattr(original, "vision_model", original.base_model).state_dict()
    moves = {name: (tuned[name] - before[name]).abs().max() for name in before}
    assert 1e-5 < max(moves.values()) < 8 * 2e-4
    assert not any(move for name, move in moves.items() if "running_" in name or "num_batches" in name)


def test_a_frozen_encoder_keeps_its_weights(views, tmp_path):
    ENCODERS["dinov2"]().save_pretrained(tmp_path / "encoder")
    train(seeing(tmp_path / "run", views, {"vision": {"encoder": str(tmp_path / "encoder"), "encoder_lr": 0}}))
    tuned, before = backbone_of(tmp_path / "run"), load_file(tmp_path / "encoder/model.safetensors")
    assert sorted(map(float, map(torch.sum, tuned.values()))) == sorted(map(float, map(torch.sum, before.values())))


def test_a_text_model_is_no_encoder(views, tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt2")
    with pytest.raises(InputError, match="is no image encoder"):
        train(seeing(tmp_path / "run", views, {"vision.encoder": str(tmp_path / "gpt2")}))


def test_fine_tuning_inherits_the_cameras(skilled_run, tmp_path, caplog):
    new = {"init": str(skilled_run), "model": {"layers": 1, "width": 32, "heads": None}, "robot.tolerance": []}
    same, renamed = write_views(tmp_path / "same.npz", keys=("spare", "top_image")), tmp_path / "renamed.npz"
    train(tiny_policy(tmp_path / "a", same, new))
    assert load(tmp_path / "a").cameras == load(skilled_run).cameras
    assert (
        evaluate(skilled_run, same).loss < evaluate(skilled_run, write_misleading(same, tmp_path / "b.npz")).loss - 0.3
    )
    write_views(renamed, keys=("ceiling",))
    with pytest.raises(InputError, match=r"Name a key for each of the policy's, in its order, with --data\.cameras"):
        train(tiny_policy(tmp_path / "b", renamed, new))
    train(tiny_policy(tmp_path / "b", renamed, new | {"data.cameras": "ceiling", "vision.rotate": 90}))
    turned = {"rotate": 90, "recorded": [64, 48], "size": [32, 24]}
    assert load(tmp_path / "b").cameras == {"ceiling": load(skilled_run).cameras["images/top"] | turned}
    assert "'ceiling', is taken for the policy's 'images/top'" in caplog.text
    assert evaluate(skilled_run, renamed, cameras="ceiling").loss == evaluate(skilled_run, same).loss
    with pytest.raises(InputError, match=r"vision\.keypoints: 8 -> 9"):
        train(tiny_policy(tmp_path / "c", same, new | {"vision.keypoints": 9}))


def test_cameras_are_never_paired_against_their_names():
    policy = ["top", "wrist"]
    assert choose_keys("set", ["wrist_rgb", "zed"], ["zed", "wrist_rgb"], policy) == ["zed", "wrist_rgb"]
    assert choose_keys("set", ["top", "wrist"], ["wrist", "top"], policy) == policy
    for asked in (["*"], ["all"], ["wrist", "zed"]):
        with pytest.raises(InputError, match="in its order"):
            choose_keys("set", ["wrist_rgb", "zed"], asked, policy)


def test_files_of_one_size_and_time_do_not_share_their_frames(tmp_path):
    paths = [write_views(tmp_path / f"{seed}.npz", seed=seed) for seed in (0, 1)]
    for path in paths:
        os.utime(path, (1, 1))
    train(seeing(tmp_path / "run", None, {"data.mix": [{"path": str(path)} for path in paths]}))
    assert not np.array_equal(*RobotDataset(Store.open(tmp_path / "run/data"), "train").pixels)


def write_misleading(original, path):
    recorded = dict(np.load(original))
    np.savez(path, **recorded | {"top_image": np.roll(recorded["top_image"], 1, axis=0)})
    return path


def test_the_sources_of_a_mixture_may_name_their_cameras_differently(views, tmp_path):
    other = write_views(tmp_path / "other.npz", keys=("ceiling",), seed=1)
    mix = [{"path": str(views)}, {"path": str(other)}]
    with pytest.raises(InputError, match=r"other\.npz gives ceiling"):
        train(seeing(tmp_path / "run", None, {"data.mix": mix}))
    train(seeing(tmp_path / "run", None, {"data.mix": [mix[0], mix[1] | {"cameras": ["ceiling"]}]}))
    first, second = RobotDataset(Store.open(tmp_path / "run/data"), "train").pixels
    assert list(load(tmp_path / "run").cameras) == ["images/top"] and not np.array_equal(first, second)
