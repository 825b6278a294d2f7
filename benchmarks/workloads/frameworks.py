"""The data pipelines of vision-language frameworks, unedited, for Qwen3-VL on 1080p JPEG files.

They pin older libraries than the other workloads use, so only frameworks.py runs them.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

from torch.utils.data import DataLoader

from . import layouts
from .registry import Files, Workload

_FIRST_SPECIAL = 151643  # ms-swift knows these tokens by their numbers
_SPECIAL = """endoftext im_start im_end object_ref_start object_ref_end box_start box_end quad_start quad_end
    vision_start vision_end vision_pad image_pad video_pad"""
_CHAT = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
)
_MODEL = "Qwen3-VL-2B-Instruct"  # ms-swift tells the kind of model by its name
_QUESTION, _ANSWER = "What is in the picture?", "Nine photographs."


def _save_model(folder: Path) -> None:
    """Qwen3-VL's settings, with a tokenizer of single bytes and no weights."""
    import tokenizers
    import transformers

    words = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words += [f"unused{index}" for index in range(len(words), _FIRST_SPECIAL)]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({it: index for index, it in enumerate(words)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.add_special_tokens([f"<|{name}|>" for name in _SPECIAL.split()])
    tokenizer = transformers.Qwen2TokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>")
    halves = [0.5] * 3
    images = transformers.Qwen2VLImageProcessorFast(
        patch_size=16, min_pixels=1 << 16, max_pixels=1 << 24, image_mean=halves, image_std=halves
    )
    videos = transformers.Qwen3VLVideoProcessor()
    transformers.Qwen3VLProcessor(images, tokenizer, videos, chat_template=_CHAT).save_pretrained(folder)
    rope = {"rope_type": "default", "mrope_section": [24, 20, 20]}
    text, vision = {"num_hidden_layers": 1, "rope_scaling": rope}, {"depth": 1}
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision)
    config.architectures = ["Qwen3VLForConditionalGeneration"]
    config.save_pretrained(folder)


def _layout(photos: Sequence[Path], root: Path) -> None:
    (root / "pictures").mkdir()
    with mock.patch.object(layouts, "TILE", (640, 360)):
        layouts.mosaics("jpeg", photos, root / "pictures")
    _save_model(root / _MODEL)


def _loader(root: Path, make_sample: Any, collate: Any, **options: Any) -> DataLoader:
    return DataLoader(
        Files(root / "pictures", make_sample),
        collate_fn=lambda samples: collate([sample for sample, _ in samples]),
        **options,
    )


def _processor(root: Path) -> Any:
    import transformers

    return transformers.AutoProcessor.from_pretrained(root / _MODEL)


def _conversation(question: str = f"<image>{_QUESTION}") -> list[dict[str, str]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": _ANSWER}]


def ms_swift(root: Path, **options: Any) -> DataLoader:
    from swift.model import get_processor
    from swift.template import get_template

    template = get_template(get_processor(str(root / _MODEL)), max_length=1 << 14)
    template.set_mode("train")

    def encode(path: str) -> Any:
        return template.encode({"messages": _conversation(), "images": [path]})

    return _loader(root, encode, template.data_collator, **options)


def llama_factory(root: Path, **options: Any) -> DataLoader:
    from llamafactory.data import SFTDataCollatorWith4DAttentionMask, get_template_and_fix_tokenizer
    from llamafactory.hparams import DataArguments, ModelArguments
    from llamafactory.model import load_tokenizer

    parts = load_tokenizer(ModelArguments(model_name_or_path=str(root / _MODEL)))
    template = get_template_and_fix_tokenizer(parts["tokenizer"], DataArguments(template="qwen3_vl"))
    # It tokenizes before training. The pictures are all of one size.
    first = layouts.labelled_files(root / "pictures")[0][0]
    messages = template.mm_plugin.process_messages(_conversation(), [first], [], [], parts["processor"])
    prompt, answer = template.encode_oneturn(parts["tokenizer"], messages)
    ids = prompt + answer

    def sample(path: str) -> dict[str, Any]:
        return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids, "images": [path]}

    return _loader(root, sample, SFTDataCollatorWith4DAttentionMask(template=template, **parts), **options)


def qwen_vl_utils(root: Path, **options: Any) -> DataLoader:
    from qwen_vl_utils import process_vision_info

    processor = _processor(root)

    def chat(path: str) -> list[dict[str, Any]]:
        return [
            {
                "role": "user",
                "content": [{"type": "image", "image": path}, {"type": "text", "text": _QUESTION}],
            }
        ]

    def collate(chats: list[Any]) -> Any:
        images, _ = process_vision_info(chats, image_patch_size=16)
        texts = processor.apply_chat_template(chats)
        return processor(text=texts, images=images, do_resize=False, return_tensors="pt")

    return _loader(root, chat, collate, **options)


def trl(root: Path, **options: Any) -> DataLoader:
    import datasets
    from trl.trainer.sft_trainer import DataCollatorForVisionLanguageModeling

    def sample(path: str) -> dict[str, Any]:
        image = datasets.Image().decode_example({"path": path, "bytes": None})
        return {"images": [image], "messages": _conversation(_QUESTION)}

    return _loader(root, sample, DataCollatorForVisionLanguageModeling(_processor(root)), **options)


FRAMEWORKS = {
    "ms-swift": Workload(_layout, ms_swift, "swift"),
    "llama-factory": Workload(_layout, llama_factory, "llamafactory"),
    "qwen-vl-utils": Workload(_layout, qwen_vl_utils, "qwen_vl_utils"),
    "trl": Workload(_layout, trl, "trl"),
}
