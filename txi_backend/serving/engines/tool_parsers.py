"""The flags with which an engine answers with tool calls. Each family of models writes its calls in its own way."""

from txi_backend.serving.engines.base import Draft

_VLLM_PARSERS = {
    ("<tool_call>", "<function=", "<parameter="): "qwen3_coder",
    ("<tool_call>", '"arguments"'): "hermes",
    ("[TOOL_CALLS]",): "mistral",
    ("<|start_header_id|>", '"parameters"'): "llama3_json",
    ("<|channel|>", "functions."): "openai",
}
"""By the marks that a chat template must hold. The first that fits is used."""


def wants_parser(draft: Draft, flag: str) -> bool:
    return bool(draft.demand and draft.demand.tools and not draft.flag_value(flag))


def set_vllm_parser(draft: Draft) -> None:
    """Without a parser, vLLM refuses every request that offers tools."""
    if not (draft.demand and draft.demand.tools):
        return
    flag = "--tool-call-parser"
    if wants_parser(draft, flag):
        stored = draft.model.configs.get("tokenizer_config.json", {}).get("chat_template")
        template = (draft.model.chat_template or str(stored or "")).replace("\\", "")
        parser = next((name for marks, name in _VLLM_PARSERS.items() if all(m in template for m in marks)), None)
        if not parser:
            require_parser(draft, flag, "refuses requests with tools")
            return
        draft.put(flag, parser)
        draft.reasons[flag] = f"Requests offer tools, and the model's chat template has the format of {flag} {parser}."
    draft.put("--enable-auto-tool-choice")


def require_parser(draft: Draft, flag: str, otherwise: str) -> None:
    """A server that cannot answer with tool calls must not be measured, or deployed, for a workload that has them."""
    draft.refuse_if_pinned(
        "no_tool_parser",
        f"Without {flag}, {draft.title} {otherwise}, and txi cannot tell which parser suits {draft.model.name}. "
        f"Add --set server.engine_args.{flag[2:]}=NAME, with the name that the model's page gives.",
    )
