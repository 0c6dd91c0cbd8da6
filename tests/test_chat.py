"""Both SDKs against a loopback server: failures, money, and never paying twice."""

import socket
import time
import traceback

import pytest
import tiny
import torch
from conftest import KEY
from server import Fails, Says

from unmix import UnmixError
from unmix.chat.chat import Chat
from unmix.chat.options import ChatOptions
from unmix.judges import prompts

PROMPTS = [f"question {i} " * 30 for i in range(200)]
both = pytest.mark.parametrize("service", ["anthropic", "openai"])


@pytest.fixture
def chat(server, tmp_path):
    def make(service="anthropic", **options):
        options = ChatOptions(**{"price": (1, 5)} | options)
        return Chat(f"{service}:m", options, tmp_path, torch.device("cpu"))

    return make


def echo(prompt):
    return Says(prompt)


@both
def test_replies_match_their_prompts_and_are_paid_for_once(server, chat, service, tmp_path):
    server.script = lambda prompt: Says(prompt, wait=0.01)
    assert [r.text for r in chat(service, concurrency=4).ask(PROMPTS[:40] * 2)] == PROMPTS[:40] * 2
    assert len(server.asked) == 40 and 1 < server.most_active <= 4
    (log,) = tmp_path.iterdir()
    log.write_bytes(log.read_bytes()[:-9])  # a kill in the middle of a write
    assert [r.text for r in chat(service).ask(PROMPTS[:42])] == PROMPTS[:42]
    assert len(server.asked) == 43 and chat(service).quote(PROMPTS[:42]).requests == 0
    assert KEY not in log.read_text()
    assert ("temperature" in server.bodies[0]) == (service == "openai")


@both
def test_each_kind_of_reply(server, chat, service):
    script = {
        "thinks": Says("ANSWER: 2", thinking="ANSWER: 1"),
        "only thinks": Says("Hmm.", thinking="ANSWER: 1"),
        "refuses": Says(None, "refused"),
        "runs on": Says("ANSWER: 1, or rather", "cut off"),
    }
    server.script = script.get
    found = [prompts.verdict(reply) for reply in chat(service).ask([*script])]
    assert [v.choice or v.failure for v in found] == [2, "unparsed", "refused", "cut off"]
    chat(service).ask([*script])
    chat(service, reply_tokens=4000).ask([*script])
    assert server.asked[4:] == ["runs on"]


@both
@pytest.mark.parametrize("trouble", [Fails(429), Fails(500), Fails(529), Says(wait=1)])
def test_passing_trouble_is_retried(server, chat, service, trouble):
    server.script = lambda prompt: trouble if len(server.asked) == 1 else Says("fine")
    assert chat(service, timeout=0.5).ask(["a"])[0].text == "fine" and len(server.asked) == 2


@both
@pytest.mark.parametrize(
    ("trouble", "message"),
    [
        (Fails(401, f"bad key {KEY}"), "key was refused"),
        (Fails(402), "out of credit"),
        (Fails(400, "Your credit balance is too low"), "out of credit"),
        (Fails(429, "You exceeded your current quota"), "out of credit"),
        (Fails(404), "model's name"),
        (Fails(429), "lower --rpm"),
        (Fails(503, "overloaded"), "503: overloaded"),
        (Says(wait=1), "timed out"),
    ],
)
def test_lasting_trouble_stops_with_its_cause_and_is_not_cached(
    server, chat, service, trouble, message, monkeypatch
):
    monkeypatch.setattr(f"unmix.chat.{service}.RETRIES", 0)
    server.script = lambda prompt: Says() if prompt in PROMPTS[:3] else trouble
    with pytest.raises(UnmixError, match=message) as raised:
        chat(service, timeout=0.4).ask(PROMPTS)
    assert KEY not in "".join(traceback.format_exception(raised.value)) and len(server.asked) < 40
    assert chat(service).quote(PROMPTS).requests == 197


@both
def test_an_unreachable_server_is_named(chat, service, monkeypatch):
    monkeypatch.setattr(f"unmix.chat.{service}.RETRIES", 0)
    with socket.socket() as ours:  # bound, so that nothing else is there, and not listening
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(UnmixError, match=r"Cannot reach the server at 127\.0\.0\.1"):
            chat(service, base_url=f"http://127.0.0.1:{ours.getsockname()[1]}").ask(["a"])


def test_a_rare_error_is_counted_and_asked_again_next_time(server, chat):
    server.script = lambda prompt: Fails(400, "too long") if prompt == PROMPTS[7] else Says()
    assert [i for i, r in enumerate(chat().ask(PROMPTS)) if r.stop == "error"] == [7]
    assert chat().quote(PROMPTS).requests == 1


def test_a_rate_limit_lowers_the_concurrency(server, chat, monkeypatch):
    monkeypatch.setattr("unmix.chat.anthropic.RETRIES", 0)
    server.script = lambda prompt: Fails(429) if len(server.active) > 2 else Says(wait=0.02)
    assert {reply.stop for reply in chat(concurrency=16).ask(PROMPTS[:30])} == {"done"}
    assert len(server.asked) > 30


def test_rpm_spaces_the_requests(server, chat):
    start = time.monotonic()
    chat(rpm=600).ask(PROMPTS[:4])
    assert time.monotonic() - start >= 0.3


def test_too_costly_or_unpriced_work_is_not_begun(server, chat):
    quote = chat().quote(PROMPTS)
    assert quote.dollars == pytest.approx((quote.tokens_in + 5 * quote.tokens_out) / 1e6)
    assert chat(batch=True).quote(PROMPTS).dollars == pytest.approx(quote.dollars / 2)
    with pytest.raises(UnmixError, match="Raise --max-cost"):
        chat(max_cost=0.99 * quote.dollars).ask(PROMPTS)
    with pytest.raises(UnmixError, match="Pass --price"):
        chat(price=None).ask(PROMPTS)
    assert not server.asked


@pytest.mark.parametrize("batch", [False, True])
def test_the_cap_holds_when_the_estimate_is_too_low(server, chat, batch, monkeypatch):
    monkeypatch.setattr("unmix.chat.anthropic.Anthropic.usual_tokens", 1)
    with pytest.raises(UnmixError, match="could pass the cap"):
        chat(max_cost=0.04, reply_tokens=100, batch=batch, concurrency=32).ask(PROMPTS)
    billed = sum(len(prompt) // 3 + 5 * 100 for prompt in server.asked) / 1e6 / (1 + batch)
    assert 0.035 < billed <= 0.04


def test_batch_results_come_in_any_order_and_errors_are_asked_again(server, chat):
    failing = {PROMPTS[3]: Fails(500), PROMPTS[4]: Fails(0)}
    server.script = lambda prompt: failing.get(prompt, Says(prompt))
    replies = chat(batch=True).ask(PROMPTS)
    assert [p for p, reply in zip(PROMPTS, replies, strict=True) if reply.text != p] == [*failing]
    server.script = echo
    assert [reply.text for reply in chat(batch=True).ask(PROMPTS)] == PROMPTS
    assert server.asked[200:] == [*failing]


def test_a_submitted_batch_is_collected_by_the_next_command(server, chat, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    server.script, server.ended = echo, False
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "unmix.chat.chat.time", type("T", (), {"time": time.time, "sleep": interrupt})
        )
        chat(batch=True).ask(PROMPTS)
    server.ended = True
    assert chat().quote(PROMPTS).requests == 0
    assert [reply.text for reply in chat().ask(PROMPTS)] == PROMPTS == server.asked


def test_a_batch_whose_id_was_lost_is_found(server, chat):
    server.script, server.after_submit = echo, Fails(504)
    with pytest.raises(UnmixError, match="504"):
        chat(batch=True).ask(PROMPTS)
    assert [reply.text for reply in chat(batch=True).ask(PROMPTS)] == PROMPTS == server.asked


def test_a_batch_that_is_gone_can_be_given_up(server, chat, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UnmixError, match="delete the line"):
        patch.setattr(server, "gone", True)
        chat(batch=True).ask(PROMPTS[:2])
    (log,) = tmp_path.iterdir()
    server.batches.clear()
    log.write_text("\n".join(row for row in log.read_text().splitlines() if "msgbatch" not in row))
    assert [reply.stop for reply in chat().ask(PROMPTS[:2])] == ["done"] * 2


def test_a_server_that_drops_part_of_the_prompt_is_called_out(server, chat, capsys, monkeypatch):
    monkeypatch.setattr(server, "answer", lambda body: (Says(), 12))
    chat("openai").ask(PROMPTS[:2])
    assert "far fewer tokens" in capsys.readouterr().err


@pytest.mark.parametrize("bos", [True, False])
def test_hf_replies_are_those_of_the_template_alone(tmp_path, bos):
    module = tiny.model().module
    module.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    if not bos:
        (tmp_path / "chat_template.jinja").write_text(tiny.tokenizer().chat_template[3:])
    asked = tiny.documents(2, words=5) + tiny.documents(1, words=20)
    chat = Chat(f"hf:{tmp_path}", ChatOptions(reply_tokens=6), tmp_path, tiny.DEVICE)
    for prompt, reply in zip(asked, chat.ask(asked), strict=True):
        ids = tiny.tokenizer()(
            f"user: {prompt}\n", add_special_tokens=bos, return_tensors="pt"
        ).input_ids
        expected = module.generate(ids, max_new_tokens=6, do_sample=False, pad_token_id=1)[
            0, ids.shape[1] :
        ]
        assert reply.text == tiny.tokenizer().decode(expected, skip_special_tokens=True)
        assert (reply.stop, reply.tokens_in) == ("cut off", ids.shape[1])
    assert chat.name == f"hf:{tmp_path.name}"
