"""A loopback server that speaks Anthropic's and OpenAI's wire formats."""

import json
import threading
import time
import zlib
from dataclasses import dataclass
from datetime import UTC, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Says:
    text: str | None = "ANSWER: 1"
    stop: str = "done"
    thinking: str | None = None
    wait: float = 0


@dataclass
class Fails:
    status: int
    message: str = "no"
    wait: float = 0


def coin(prompt):
    return Says(f"It is a guess.\nANSWER: {1 + zlib.crc32(prompt.encode()) % 2}")


class Server(ThreadingHTTPServer):
    """`script` maps a prompt to Says or Fails. `asked` has every prompt, retries included."""

    request_queue_size = 128

    def __init__(self, script=coin):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.url = script, f"http://127.0.0.1:{self.server_port}"
        self.asked, self.bodies, self.batches, self.active, self.most_active = [], [], {}, set(), 0
        self.ended, self.gone, self.after_submit, self.models = True, False, None, None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients time out and get killed."""

    def answer(self, body):
        prompt = body["messages"][0]["content"]
        self.asked.append(prompt)
        self.bodies.append(body)
        self.active.add(thread := threading.get_ident())
        self.most_active = max(self.most_active, len(self.active))
        time.sleep((found := self.script(prompt)).wait)
        self.active.discard(thread)
        return found, len(prompt) // 3

    def batch(self, name):
        created, results = self.batches[name]
        counts = dict.fromkeys(["canceled", "errored", "expired", "processing", "succeeded"], 0)
        return {
            "id": name,
            "type": "message_batch",
            "created_at": created,
            "expires_at": created,
            "processing_status": "ended" if self.ended else "in_progress",
            "request_counts": counts | {"succeeded" if self.ended else "processing": len(results)},
            "results_url": f"{self.url}/v1/messages/batches/{name}/results" if self.ended else None,
        }


def _error(fails):
    return {"type": "error", "error": {"type": "api_error", "message": fails.message}}


def _message(says, tokens):
    stops = {"done": "end_turn", "refused": "refusal", "cut off": "max_tokens"}
    thinking = [{"type": "thinking", "thinking": says.thinking, "signature": "s"}]
    return {
        "id": "msg",
        "type": "message",
        "role": "assistant",
        "model": "m",
        "content": thinking * bool(says.thinking)
        + [{"type": "text", "text": says.text}] * bool(says.text),
        "stop_reason": stops[says.stop],
        "usage": {"input_tokens": tokens, "output_tokens": 100},
    }


def _completion(says, tokens):
    stops = {"done": "stop", "refused": "content_filter", "cut off": "length"}
    text = f"<think>{says.thinking}</think>{says.text}" if says.thinking else says.text
    message = {"role": "assistant", "content": text}
    return {
        "id": "chat",
        "object": "chat.completion",
        "created": 0,
        "model": "m",
        "choices": [{"index": 0, "message": message, "finish_reason": stops[says.stop]}],
        "usage": {"prompt_tokens": tokens, "completion_tokens": 100, "total_tokens": tokens + 100},
    }


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def send(self, body, status=200):
        data = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(data)))
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        self.wfile.write(data)

    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["content-length"])))
        if "requests" in body:
            results = []
            for request in body["requests"]:
                found, tokens = server.answer(request["params"])
                if isinstance(found, Says):
                    result = {"type": "succeeded", "message": _message(found, tokens)}
                else:
                    result = (
                        {"type": "errored", "error": _error(found)}
                        if found.status
                        else {"type": "expired"}
                    )
                results.append({"custom_id": request["custom_id"], "result": result})
            server.batches[name := f"msgbatch_{len(server.batches)}"] = (
                datetime.now(UTC).isoformat(),
                results,
            )
            if lost := server.after_submit:
                return self.send(_error(lost), lost.status)
            return self.send(server.batch(name))
        found, tokens = server.answer(body)
        if isinstance(found, Fails):
            return self.send(_error(found), found.status)
        return self.send((_message if "/messages" in self.path else _completion)(found, tokens))

    def do_GET(self):
        server, parts = self.server, self.path.partition("?")[0].split("/")
        if "models" in parts:
            fails = server.models
            return self.send(_error(fails), fails.status) if fails else self.send({"data": []})
        if parts[-1] == "batches":
            return self.send(
                {"data": [*map(server.batch, server.batches)][::-1], "has_more": False}
            )
        if server.gone:
            return self.send(_error(Fails(404)), 404)
        if parts[-1] == "results":
            return self.send(
                "".join(json.dumps(r) + "\n" for r in server.batches[parts[-2]][1][::-1])
            )
        return self.send(server.batch(parts[-1]))
