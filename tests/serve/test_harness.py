"""lm-evaluation-harness gives the same figures through `eval --tasks`, the server and its own `hf` back end."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import tiny
from pretrained import SMOLLM2, from_base, save_tiny, smollm2

from tokenloom import evaluate_questions, evaluate_tasks, load, train

DOCUMENTS = [
    {"question": "The capital of France is", "choices": ["Rome", "Paris", "a big red house"], "answer": 1},
    {"question": "the cat sees", "choices": ["a dog", "the old tree", "near"], "answer": 0},
    {"question": "北京是中国的", "choices": ["首都 😀", "猫"], "answer": 0},
    {"question": "Two and two make", "choices": ["4", "5", "four <|im_end|>"], "answer": 1},
]
KINDS = {
    "choice": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"},
    "greedy": {"output_type": "loglikelihood", "doc_to_target": " {{choices[answer]}}"},
    "rolling": {"output_type": "loglikelihood_rolling", "doc_to_target": "{{question * 20}}", "doc_to_text": ""},
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[answer]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 6},
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "quiz.jsonl").write_text("".join(json.dumps(each) + "\n" for each in DOCUMENTS))
    data = {"data_files": {"test": str(folder / "quiz.jsonl")}, "cache_dir": str(folder / "cache")}
    for name, kind in KINDS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task | {"doc_to_text": "question"} | kind))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
        patch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # It runs pip, which takes seconds.
        patch.setenv("NO_PROXY", "127.0.0.1")
        yield {name: str(folder / f"{name}.yaml") for name in KINDS} | {"quiz": folder / "quiz.jsonl"}


def harness(backend, arguments, files, **options):
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=False)
    return simple_evaluate(backend, arguments, files, task_manager=manager, bootstrap_iters=0, **options)


def assert_same(ours, theirs, tolerance):
    for task, samples in theirs["samples"].items():
        for our, their in zip(ours["samples"][task], samples, strict=True):
            if task == "written":
                assert our["filtered_resps"] == their["filtered_resps"]
            else:  # Beside a log-likelihood may stand whether it is the greedy continuation.
                np.testing.assert_allclose(our["filtered_resps"], their["filtered_resps"], atol=tolerance, rtol=0)
        assert ours["results"][task].get("acc,none") == theirs["results"][task].get("acc,none")


@pytest.mark.parametrize("options", [{}, {"apply_chat_template": True, "num_fewshot": 1}])
def test_each_kind_of_task_matches_the_hf_back_end(tmp_path, tasks, options):
    save_tiny(tmp_path, vocab_size=load(save_tiny(tmp_path / "first")).tokenizer.vocab_size)  # Each id is a token.
    files = [tasks[name] for name in KINDS if not (options and name == "rolling")]
    theirs = harness("hf", {"pretrained": str(tmp_path), "dtype": "float32", "device": "cpu"}, files, **options)
    assert_same(evaluate_tasks(load(tmp_path), files, log_samples=True, **options), theirs, 2e-3)


def test_smollm2_scores_alike_in_the_command_the_server_and_the_hf_back_end(tasks, serve, command):
    smollm2()
    files, model = [tasks["choice"], tasks["greedy"]], load(SMOLLM2)
    theirs = harness("hf", {"pretrained": SMOLLM2, "dtype": "float32", "device": "cpu"}, files)
    assert_same(json.loads(command("eval", SMOLLM2, "--tasks", *files, "--json", "--log-samples")[1]), theirs, 0.01)
    served = harness(
        "local-completions", {"model": SMOLLM2, "base_url": f"http://{serve(model)}/v1/completions"}, files
    )
    assert_same(served, theirs, 0.01)
    assert evaluate_questions(model, tasks["quiz"])["question_accuracy"] == theirs["results"]["choice"]["acc,none"]


def test_an_lstm_and_a_lora_need_no_export(tmp_path, corpus, tasks, command):
    train(tiny(tmp_path / "lstm", corpus, {"model.kind": "lstm", "model.heads": None, "tokenizer.kind": "byte"}))
    save_tiny(tmp_path / "base")
    train(tiny(tmp_path / "lora", corpus, from_base(tmp_path / "base") | {"lora.rank": 2, "optimizer.lr": 0.05}))
    for run in (tmp_path / "lstm", tmp_path / "lora"):
        status, printed, _ = command("eval", run, "--tasks", tasks["choice"], "--limit", 2, "--json", "--log-samples")
        samples = json.loads(printed)["samples"]["choice"]
        expected = load(run).score("the cat sees", [" a dog", " the old tree", " near"])
        assert status == 0 and len(samples) == 2
        assert [logprob for logprob, _ in samples[1]["filtered_resps"]] == pytest.approx(expected, abs=1e-3)
    table = command("eval", tmp_path / "lstm", "--tasks", f"{tasks['rolling']},{tasks['written']}")[1]
    assert "bits_per_byte" in table and "exact_match" in table


def test_a_groups_file_runs_its_tasks_on_the_checkpoint_that_is_named(
    finished_run, tasks, command, monkeypatch, caplog
):
    from lm_eval.tasks import TaskManager

    # The index of the harness's own tasks would take seconds.
    monkeypatch.setattr("lm_eval.tasks.TaskManager", lambda include_path, **_: TaskManager(None, include_path, False))
    (group := tasks["quiz"].with_name("mine.yaml")).write_text("group: mine\ntask: [choice, greedy]\n")
    results = json.loads(command("eval", finished_run, "--tasks", group, "--json")[1])
    assert results["group_subtasks"]["mine"] == ["choice", "greedy"] and results["config"]["step"] == 8
    assert "Scoring step 8, which the rule latest picks" in caplog.text
    assert (
        "Did you mean choice?" in command("eval", finished_run, "--tasks", "choise", "--include-path", group.parent)[2]
    )


def test_mistakes_are_named(tmp_path, finished_run, tasks, command):
    (tmp_path / "broken.yaml").write_text(
        yaml.safe_dump({"task": "broken", "dataset_path": "json", "test_split": 5, "output_type": "x"})
    )
    for flags, said in [
        (["--tasks", tasks["quiz"]], "Try --questions.path"),
        (["--tasks", tmp_path / "none.yaml"], "There is no task file"),
        (["--tasks", tmp_path / "broken.yaml"], "could not run the tasks"),
        (["--tasks", tasks["choice"], "--data.path", "a.txt"], "only one of"),
        (["--limit", 3], "--limit is for --tasks"),
    ]:
        status, _, error = command("eval", finished_run, *flags)
        assert status == 2 and said in error


def test_answers_that_name_no_choice_are_counted(tmp_path, finished_run, tasks, caplog):
    evaluate_tasks(load(finished_run), tasks["choice"])
    assert "none of their choices" not in caplog.text
    task = yaml.safe_load(Path(tasks["choice"]).read_text()) | {"doc_to_target": "{{'AB'[answer]}}"}
    (tmp_path / "letters.yaml").write_text(yaml.safe_dump(task))
    evaluate_tasks(load(finished_run), tmp_path / "letters.yaml")
    assert f"The answer of {len(DOCUMENTS)} document(s) is none of their choices" in caplog.text
