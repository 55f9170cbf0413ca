"""What a card tells a stranger who wants to use the model: its prompt, and code that runs."""

import json
import re
import textwrap
from collections.abc import Mapping

from huggingface_hub import ModelCard

from trl_zvp.data.templates import TEMPLATES, Template, make_prompt, template_fields
from trl_zvp.generation.prompts import is_prefilled
from trl_zvp.publishing import card
from trl_zvp.store.sampling import Sampling
from trl_zvp.store.setup import Setup


def describe_use(model_card: ModelCard, setup: Setup, bos_token: str | None) -> None:
    task = setup.get("task", {})
    template = task.get("template")
    turns = [{"role": "text", "content": template}] if isinstance(template, str) else template or []
    # An indented block stays text, whatever it holds.
    parts = [
        f"{card.escaped(turn['role'].capitalize())}:\n\n"
        + textwrap.indent("\n".join(turn["content"].splitlines()), "    ")
        for turn in turns
    ]
    lead = "The model was trained on this prompt, with a problem's own values in place of the names in braces."
    parts.insert(0, lead if template else "The training data held finished prompts, which follow no one template.")
    if names := [code["name"] for code in task.get("code", []) if code["role"] in ("tools", "environment_factory")]:
        parts.append(f"It could use {card.escaped(', '.join(names))}. The code below runs without these tools.")
    card.set_section(model_card, "## Prompt", "\n\n".join(parts), before="## Quick start")
    code = "\n".join([*_loading(setup), "", *_asking(setup, bos_token)])
    card.set_section(model_card, "## Quick start", f"```python\n{code}\n```", before="## Training")


def _loading(setup: Setup) -> list[str]:
    """An adapter fits only the class that it was trained with, and a checkpoint may load under several."""
    loader = setup.get("architecture") or "AutoModelForCausalLM"
    imported, options = [loader, "AutoTokenizer"], f'dtype="{setup.get("dtype", "auto")}", device_map="auto"'
    if four_bits := {k: v for k, v in (setup.get("quantization") or {}).items() if re.match("load_in|bnb_4bit", k)}:
        imported.append("BitsAndBytesConfig")
        options += f", quantization_config=BitsAndBytesConfig({_keywords(four_bits)})"
    lines = [
        f"from transformers import {', '.join(sorted(imported))}",
        "",
        f'name = "{card.NO_REPOSITORY}"',
        "tokenizer = AutoTokenizer.from_pretrained(name)",
    ]
    if not (base := setup.get("base")):
        return [*lines, f"model = {loader}.from_pretrained(name, {options})"]
    lines.append("adapter = PeftConfig.from_pretrained(name)")
    lines.append(f"base = {loader}.from_pretrained(")
    lines.append(f"    adapter.base_model_name_or_path, revision=adapter.revision, {options}\n)")
    if base.get("resized_to"):
        lines.append(f"base.resize_token_embeddings({base['resized_to']})")
    return ["from peft import PeftConfig, PeftModel", *lines, "model = PeftModel.from_pretrained(base, name)"]


def _asking(setup: Setup, bos_token: str | None) -> list[str]:
    task = setup.get("task", {})
    template = task.get("template") or TEMPLATES["user" if task.get("is_chat") else "raw"]
    if isinstance(template, str):
        has_bos = bos_token and template.startswith(bos_token)
        call, options = "tokenizer", {"add_special_tokens": False} if has_bos else {}
    else:
        call = "tokenizer.apply_chat_template"
        options = {"continue_final_message" if is_prefilled(template) else "add_generation_prompt": True}
        options |= (task.get("settings") or {}).get("chat_template_kwargs") or {}
    sampling = Sampling.of(setup["sampling"]) if "temperature" in (setup.get("sampling") or {}) else Sampling(top_p=1.0)
    generation = {"max_new_tokens": sampling.max_completion_length or 512, "do_sample": True}
    generation |= {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k")}
    if task.get("end_tokens"):
        generation["eos_token_id"] = task["end_tokens"]
    row = {name: "What is 17 times 3?" if name == "problem" else "..." for name in template_fields(template)}
    return [
        f"row = {json.dumps(row)}",
        f"prompt = {_prompt_expression(template)}",
        f"inputs = {call}(prompt, {_keywords(options | {'return_tensors': 'pt'})}).to(model.device)",
        f"output = model.generate(**inputs, {_keywords(generation)})",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]


def _prompt_expression(template: Template) -> str:
    """JSON's texts are Python's too, and hold no line break that could end the block of code."""
    names = template_fields(template)
    marks = {name: f"\0{index}\0" for index, name in enumerate(names)}
    prompt = json.dumps(make_prompt(marks.get("problem", ""), template, marks), ensure_ascii=False)
    prompt = re.sub(r"\\u0000(\d+)\\u0000", lambda m: f'" + row[{json.dumps(names[int(m[1])])}] + "', prompt)
    return re.sub(r'(?<!\\)"" \+ (?=row)|(?<=\]) \+ ""', "", prompt)


def _keywords(values: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in values.items() if name.isidentifier())
