"""What each provider answers with a 400. `issued` holds the thinking that the server has given out."""

import json
import re


class Rejected(Exception):
    pass


def require(condition, message):
    if not condition:
        raise Rejected(message)


def common(body, names):
    require(body.get("model"), "model is required.")
    require(body.get("tools") != [], "tools must not be empty.")
    require(len(set(names)) == len(names), "Tool names must be unique.")
    for name in names:
        require(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name), f"The tool name {name!r} is not allowed.")


def subschemas(schema):
    yield schema
    parts = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values(), *schema.get("anyOf", ())]
    for part in [*parts, schema.get("items")]:
        if isinstance(part, dict):
            yield from subschemas(part)


def tool_schemas(schemas):
    for schema in schemas:
        require(schema.get("type") == "object", "A tool's schema must have the type 'object'.")
        require(not schema.keys() & {"oneOf", "allOf", "anyOf"}, "A tool's schema cannot have a union at the top.")
        for part in subschemas(schema):
            require(not isinstance(part.get("items"), list), "A schema must match JSON Schema draft 2020-12.")
            require(isinstance(part.get("required", []), list), "A schema must match JSON Schema draft 2020-12.")


def openai_schemas(tools, answer):
    tool_schemas(tools)
    require(not any(schema.keys() & {"enum", "not"} for schema in tools), "A schema cannot have 'not' at the top.")
    for part in [part for schema in [*tools, *([answer["schema"]] if answer else [])] for part in subschemas(schema)]:
        require(not re.search(r"\(\?<?[=!]", part.get("pattern", "")), "Regex lookaround is not supported.")
        require(part.get("type") != "array" or "items" in part, "An array schema is missing items.")
    openai_format(answer)


def enforceable(schema, forbidden):
    for part in subschemas(schema):
        require(not part.keys() & forbidden, f"{part.keys() & forbidden} is not permitted in a schema.")
        require(part.keys() & {"type", "anyOf", "$ref", "enum", "const"}, "A schema must have a type.")
        if part.get("type") == "object":
            require(part.get("additionalProperties") is False, "additionalProperties must be false.")


def openai_format(answer):
    if answer and answer.get("strict"):
        require(answer["schema"].get("type") == "object", "The root of a schema must be an object.")
        enforceable(answer["schema"], {"oneOf", "allOf", "default", "prefixItems", "uniqueItems"})
        for part in subschemas(answer["schema"]):
            require(set(part.get("required", ())) == set(part.get("properties", ())), "Every field must be required.")
            require("$ref" not in part or len(part) == 1, "$ref cannot have other keywords beside it.")


def chat(body, issued):
    common(body, [tool["function"]["name"] for tool in body.get("tools", ())])
    schemas = [tool["function"]["parameters"] for tool in body.get("tools", ())]
    openai_schemas(schemas, body.get("response_format", {}).get("json_schema"))
    require(body.get("messages"), "messages must not be empty.")
    unanswered, previous = [], None
    for message in body["messages"]:
        role = message["role"]
        if role == "tool":
            require(message["tool_call_id"] in unanswered, "A tool message must answer a call just before it.")
            require(isinstance(message["content"], str), "A tool message's content must be text.")
            unanswered.remove(message["tool_call_id"])
        else:
            require(not unanswered, f"The tool calls {unanswered} have no results.")
            require(message.get("tool_calls") != [], "tool_calls must not be empty.")
            calls = message.get("tool_calls", ())
            require(message.get("content") is not None or calls, "A message needs content.")
            unanswered = [call["id"] for call in calls]
            require(len(set(unanswered)) == len(unanswered), "Tool call ids must be unique.")
            # These three are rules of local servers and their chat templates.
            require(all(is_object(call["function"]["arguments"]) for call in calls), "Arguments must be an object.")
            require(role != "system" or previous is None, "The system message must come first.")
            require((previous, role) != ("user", "user"), "Roles must alternate.")
        previous = role
    require(not unanswered, f"The tool calls {unanswered} have no results.")


def is_object(text):
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


def responses(body, issued):
    common(body, [tool["name"] for tool in body.get("tools", ())])
    openai_schemas([tool["parameters"] for tool in body.get("tools", ())], body.get("text", {}).get("format"))
    items, called, answered = body.get("input"), set(), set()
    require(items, "input must not be empty.")
    for index, item in enumerate(items):
        kind = item.get("type", "message")
        if kind == "reasoning":
            require(item == issued.get(item.get("id")), "The reasoning item could not be verified.")
            following = items[index + 1 : index + 2]
            require(following and issued.get(following[0].get("id")) == item, "Reasoning needs its following item.")
        elif thought := issued.get(item.get("id")):
            require(thought in items[:index], f"Item {item['id']} came without its reasoning item.")
        if kind == "function_call":
            require(len(item["call_id"]) <= 64 and item["call_id"] not in called, "A call_id is too long or repeated.")
            called.add(item["call_id"])
        elif kind == "function_call_output":
            require(item["call_id"] in called - answered, f"No tool call found for the output {item['call_id']}.")
            answered.add(item["call_id"])
        elif kind == "message" and not isinstance(item["content"], str):
            allowed = {"output_text", "refusal"} if item["role"] == "assistant" else {"input_text", "input_image"}
            require({part["type"] for part in item["content"]} <= allowed, f"Content must be one of {allowed}.")
    require(called == answered, f"No tool output found for the calls {called - answered}.")


def messages(body, issued):
    require(body.get("stream") is True, "This server only streams Messages.")
    common(body, [tool["name"] for tool in body.get("tools", ())])
    require(isinstance(body.get("max_tokens"), int), "max_tokens is required.")
    if answer := body.get("output_config", {}).get("format"):
        enforceable(answer["schema"], {"oneOf", "minimum", "maximum", "minLength", "maxLength", "maxItems"})
        require(sum("anyOf" in part for part in subschemas(answer["schema"])) <= 16, "Too many union types.")
    tool_schemas(schemas := [tool["input_schema"] for tool in body.get("tools", ())])
    for name in [name for schema in schemas for name in schema.get("properties", ())]:
        require(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", name), f"The property key {name!r} is not allowed.")
    turns = body.get("messages")
    require(turns and turns[0]["role"] == turns[-1]["role"] == "user", "The first and last turns must be the user's.")
    everything = [*body.get("tools", ()), *body.get("system", ()), *(b for turn in turns for b in turn["content"])]
    require(sum("cache_control" in block for block in everything) <= 4, "At most 4 blocks may have cache_control.")
    for block in everything:
        require(block.get("type") != "text" or block["text"].strip(), "Text blocks must not be blank.")
        require(block.get("type") != "thinking" or block == issued.get(block["signature"]), "Invalid signature.")
    unanswered, seen = [], set()
    for turn in turns:
        blocks = turn["content"]
        require(turn["role"] in ("user", "assistant") and blocks, "A turn needs a known role and content.")
        results = [block for block in blocks if block["type"] == "tool_result"]
        require(blocks[: len(results)] == results, "tool_result blocks must come first in their turn.")
        require(sorted(r["tool_use_id"] for r in results) == sorted(unanswered), "Each tool_use needs its result next.")
        require(all(r.get("content") for r in results if r.get("is_error")), "An error result needs content.")
        errors = [r["content"] for r in results if r.get("is_error") and isinstance(r["content"], list)]
        require(all(part["type"] == "text" for parts in errors for part in parts), "An error result takes only text.")
        calls = [block for block in blocks if block["type"] == "tool_use"]
        unanswered = [call["id"] for call in calls]
        for call in calls:
            require(re.fullmatch(r"[a-zA-Z0-9_-]+", call["id"]) and call["id"] not in seen, "Bad or repeated id.")
            require(isinstance(call["input"], dict), "A tool_use's input must be an object.")
            seen.add(call["id"])
            model, thoughts = issued.get(call["id"], (None, []))
            if model == body["model"] and turn is turns[-2]:
                require(blocks[: len(thoughts)] == thoughts, "The latest turn's thinking cannot be modified.")


RULES = {"openai-chat": chat, "openai": responses, "anthropic": messages}
