"""Reads a conversation's turns, their parts and their images into OpenAI's shape."""

from base64 import b64encode
from pathlib import Path
from typing import Any

from txi_backend.measuring.workloads.cells import shown

_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "ai", "bot", "chatbot"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
    "function_call": "assistant",
}
_IMAGE_TYPES = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".webp": "webp"}
_IMAGE_BYTES = 12 * 2**20


def message_text(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(p["text"] for p in content if p["type"] == "text")


def has_media(messages: list[dict[str, Any]]) -> bool:
    return any(p["type"] != "text" for m in messages if isinstance(m.get("content"), list) for p in m["content"])


def read_text(name: str, value: Any) -> str:
    if type(value) in (int, float):
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f"{name} is {shown(value)}, not text")
    # Scraped chats hold halves of emoji, which no tokenizer or server accepts.
    return value if value.isascii() else value.encode(errors="replace").decode()


def read_role(name: object) -> str | None:
    """OpenAI's name for a role, or None if it is no role that files are known to have."""
    return _ROLES.get(name.strip().lower()) if isinstance(name, str) else None


def read_message(turn: dict[str, Any]) -> dict[str, Any]:
    turn = {key.lower(): value for key, value in turn.items()}
    role, content = turn.get("role", turn.get("from")), turn.get("content", turn.get("value"))
    if not isinstance(role, str) or not turn.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise ValueError(f"the message {shown(turn)} needs a role and content, as in OpenAI's chat API")
    if isinstance(content, list):
        content = [_part(part) for part in content]
    elif content is not None:
        content = read_text("a message's content", content)
    rest = {key: turn[key] for key in ("name", "tool_calls", "tool_call_id") if turn.get(key)}
    if turn.get("function_call"):  # OpenAI's older form of a call.
        rest.setdefault("tool_calls", [turn["function_call"]])
    if isinstance(reasoning := turn.get("reasoning_content") or turn.get("reasoning"), str):
        rest["reasoning"] = read_text("a message's reasoning", reasoning)
    return {"role": read_role(role) or role.strip().lower(), "content": content, **rest}


def _part(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict) or not isinstance(part.get("type"), str):
        raise ValueError(f"the content part {shown(part)} needs a type, as in OpenAI's chat API")
    if part["type"] in ("text", "input_text", "output_text"):
        text = part.get("text", part.get("value", part.get("content")))
        return {"type": "text", "text": read_text("a part's text", text)}
    if part["type"] == "image_url" and isinstance(url := part.get("value", part.get("image_url")), str):
        return {"type": "image_url", "image_url": {"url": url}}
    return part


def image_url(image: Any, folder: Path) -> str:
    """The URL to send for an image. A web URL is left for the server to fetch, and a file becomes a data URL.

    A dataset may come from anyone, so it can name only files in its own folder.
    """
    if isinstance(image, dict) and isinstance(data := image.get("bytes"), bytes):  # Parquet holds the image itself.
        kind = _IMAGE_TYPES.get(Path(str(image.get("path"))).suffix.lower(), "png" if b"PNG" in data[:4] else "jpeg")
        return f"data:image/{kind};base64,{b64encode(data).decode()}"
    name = read_text("an image", image.get("url") if isinstance(image, dict) else image)
    if name.startswith(("http://", "https://", "data:")):
        return name
    file = (folder / name).resolve()
    if file.suffix.lower() not in _IMAGE_TYPES or not file.is_relative_to(folder.resolve()):
        raise ValueError(f"the image {shown(name)} must be a URL, or a PNG, JPEG, GIF or WebP file under {folder}")
    try:
        if not file.is_file() or file.stat().st_size > _IMAGE_BYTES:
            raise ValueError(f"the image {file} is missing, or larger than the limit of {_IMAGE_BYTES // 2**20} MiB")
        return f"data:image/{_IMAGE_TYPES[file.suffix.lower()]};base64,{b64encode(file.read_bytes()).decode()}"
    except OSError as error:
        raise ValueError(f"cannot read the image {file}: {error.strerror}") from None
