"""What a card tells a stranger who wants to use the model: its prompt, and code that runs."""

import json
import re
import textwrap

from huggingface_hub import ModelCard

from trl_zvp.data.templates import TEMPLATES, make_prompt, template_fields
from trl_zvp.publishing import card
from trl_zvp.store.files import Record
from trl_zvp.store.sampling import Sampling


def describe_use(model_card: ModelCard, setup: Record) -> None:
    """From the record that `read_setup` gives."""
    task = setup.get("task", {})
    template = task.get("template")
    turns = [{"role": "text", "content": template}] if isinstance(template, str) else template or []
    # An indented block stays text, whatever it holds.
    parts = [
        f"{card.as_text(turn['role'].capitalize())}:\n\n"
        + textwrap.indent("\n".join(turn["content"].splitlines()), "    ")
        for turn in turns
    ]
    lead = "The model was trained on this prompt, with a problem's own values in place of the names in braces."
    parts.insert(0, lead if template else "The training data held finished prompts, which follow no one template.")
    if names := [code["name"] for code in task.get("code", []) if code["role"] in ("tools", "environment_factory")]:
        parts.append(f"It could use {card.as_text(', '.join(names))}. The code below runs without these tools.")
    card.set_section(model_card, "## Prompt", "\n\n".join(parts), before="## Quick start")
    card.set_section(model_card, "## Quick start", f"```python\n{_quick_start(setup)}\n```", before="## Training")


def _quick_start(setup: Record) -> str:
    task = setup.get("task", {})
    template = task.get("template") or TEMPLATES["user" if task.get("is_chat") else "raw"]
    names = template_fields(template)
    marks = {name: f"\0{index}\0" for index, name in enumerate(names)}
    # JSON's texts are Python's too, and hold no line break that could end the block of code.
    prompt = json.dumps(make_prompt(marks.get("problem", ""), template, marks), ensure_ascii=False)
    prompt = re.sub(r"\\u0000(\d+)\\u0000", lambda m: f'" + row[{json.dumps(names[int(m[1])])}] + "', prompt)
    prompt = re.sub(r'(?<!\\)"" \+ (?=row)|(?<=\]) \+ ""', "", prompt)

    options = (task.get("settings") or {}).get("chat_template_kwargs") or {}
    chat = f".apply_chat_template(prompt, add_generation_prompt=True, {_keywords(options)}"
    sampling = Sampling.of(setup["sampling"]) if "temperature" in (setup.get("sampling") or {}) else Sampling(top_p=1.0)
    generation = {"max_new_tokens": sampling.max_completion_length or 512, "do_sample": True}
    generation |= {name: getattr(sampling, name) for name in ("temperature", "top_p", "top_k")}
    generation |= {"eos_token_id": task["end_tokens"]} if task.get("end_tokens") else {}
    four_bits = {k: v for k, v in (setup.get("quantization") or {}).items() if re.match("load_in|bnb_4bit", k)}
    loader = "AutoPeftModelForCausalLM" if setup.get("base") else "AutoModelForCausalLM"
    imported = [loader] * (not setup.get("base")) + ["AutoTokenizer"] + ["BitsAndBytesConfig"] * bool(four_bits)
    quantised = f", quantization_config=BitsAndBytesConfig({_keywords(four_bits)[:-2]})" * bool(four_bits)
    row = {name: "What is 17 times 3?" if name == "problem" else "..." for name in names}
    lines = [
        *[f"from peft import {loader}"] * bool(setup.get("base")),
        f"from transformers import {', '.join(imported)}",
        "",
        f'name = "{card.NO_REPOSITORY}"',
        "tokenizer = AutoTokenizer.from_pretrained(name)",
        f'model = {loader}.from_pretrained(name, dtype="{setup.get("dtype", "auto")}", device_map="auto"{quantised})',
        "",
        f"row = {json.dumps(row)}",
        f"prompt = {prompt}",
        f'inputs = tokenizer{"(prompt, " if isinstance(template, str) else chat}return_tensors="pt").to(model.device)',
        f"output = model.generate(**inputs, {_keywords(generation)[:-2]})",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n".join(lines)


def _keywords(values: Record) -> str:
    return "".join(f"{name}={value!r}, " for name, value in values.items() if name.isidentifier())
