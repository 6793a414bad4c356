"""On a CPU, against the best that a user gets without writing kernels, and against the releases' way."""

import warnings
from functools import cache, partial

import baseline
import inputs
import onnxruntime
import open_clip
import torch
import torch._inductor.config
from onnxruntime.quantization import quantize_dynamic
from PIL import Image

import atprompt
from atprompt.backbones.adaptation import Adaptation, Tokens
from atprompt.backbones.backbone import load_backbone
from atprompt.backbones.devices import has_int8
from atprompt.console import silenced
from atprompt.prompts.layout import attribute_layout
from atprompt.prompts.names import template_features
from atprompt.prompts.prompt import Prompt

CPU = torch.device("cpu")
TEMPLATE = "a photo of a {}."
BATCH, TEXT_BATCH = 8, 30


def in_bf16(work):
    return torch.autocast("cpu", torch.bfloat16)(work)


def compiled(bench, work):
    """In bf16, by `torch.compile` with frozen weights, which lets it pack them. The first call compiles."""
    optimised = torch.compile(work, backend="eager" if bench.miniature else "inductor", dynamic=False)

    def call(*given):
        with torch.no_grad(), torch._inductor.config.patch(freezing=True):
            return in_bf16(optimised)(*given)

    return call


@cache
def compiled_image_tower(bench):
    plain = baseline.plain_backbone(bench.backbone(), CPU)
    tower, size = compiled(bench, plain.image.visual), plain.preprocess.size
    tower(torch.zeros(BATCH, 3, size, size))
    return tower


def row(label, times, ours="ours"):
    """With our time as `ours` names it, and each peer's."""
    peers = {name: ms for name, ms in times.items() if not name.startswith("ours")}
    return {"work": label, "ours": times[ours], **peers}


def text(bench):
    clip, plain = load_backbone(bench.backbone(), CPU), baseline.plain_backbone(bench.backbone(), CPU)
    names, layout = inputs.class_names(bench.count(50)), attribute_layout(["color", "shape"], 2, 2)
    ours, theirs = (partial(Prompt(backbone, [layout], names), names) for backbone in (clip, plain))
    forwards = {"ours": ours, "autocast": in_bf16(theirs), "plain": theirs}
    yield row(f"Text forward and backward, {len(names)} classes", bench.race(with_backward(forwards)))

    names = inputs.class_names(bench.count(300))
    sentences = [TEMPLATE.format(name) for name in names]

    @torch.no_grad()
    def in_batches(encode):
        return [encode(part) for part in open_clip.tokenize(sentences).split(TEXT_BATCH)]

    compiled_tower = compiled(bench, plain.model.encode_text)
    compiled_tower(open_clip.tokenize(sentences[:TEXT_BATCH]))
    contenders = {
        "ours": lambda: template_features(clip, TEMPLATE, names),
        "autocast": in_bf16(partial(in_batches, plain.model.encode_text)),
        "compiled": partial(in_batches, compiled_tower),
    }
    yield row(f"Scoring {len(names)} new names", bench.race(contenders))


def with_backward(forwards):
    return {name: lambda forward=forward: forward().sum().backward() for name, forward in forwards.items()}


def image(bench):
    default, exact = (load_backbone(bench.backbone(), CPU, precision) for precision in ("fp16", "fp32"))
    plain, size = baseline.plain_backbone(bench.backbone(), CPU), default.preprocess.size

    def forwards(*given):
        towers = {"ours": default.image, "ours_fp32": exact.image, "autocast": in_bf16(plain.image.forward)}
        return {name: partial(tower, *given) for name, tower in (towers | {"plain": plain.image}).items()}

    pixels = torch.randn(BATCH, 3, size, size)
    times = bench.race(forwards(pixels) | {"compiled": partial(compiled_image_tower(bench), pixels)})
    yield row(f"Frozen image tower, {BATCH} images", times)
    yield row("The same in fp32", times, "ours_fp32")

    prompts = torch.randn(min(9, default.image.depth), 4, default.image.width, requires_grad=True)
    prompted = forwards(pixels[:4], Adaptation(inserted=Tokens(prompts)))
    del prompted["ours_fp32"]  # with gradients, our forward pass is in fp32 anyway
    prompted["ours"]().sum().backward()  # loads that tower
    yield row("Prompted image tower, forward and backward, 4 images", bench.race(with_backward(prompted)))


def onnx_towers(visual, size, folder):
    """open_clip's image tower in ONNX Runtime: as exported, and after its dynamic int8 quantisation."""
    exported, quantised = folder / "tower.onnx", folder / "tower-int8.onnx"
    with silenced(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(visual, (torch.zeros(BATCH, 3, size, size),), exported, input_names=["pixels"])
        quantize_dynamic(exported, quantised, op_types_to_quantize=["MatMul", "Gemm"])
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()

    def tower(file):
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        return lambda pixels: torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])

    return tower(exported), tower(quantised)


def predict(bench):
    """Class features are at hand for every contender."""
    backbone, names = bench.backbone(), inputs.class_names(10)
    files = inputs.photos(bench.work, (500, 375), 2 * BATCH)
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{backbone}")
    with torch.no_grad():
        weight = 100 * model.eval().encode_text(open_clip.tokenize(names), normalize=True)

    @torch.no_grad()
    def by_hand(tower):
        pixels = torch.stack([transform(Image.open(file)) for file in files])
        features = torch.cat([tower(part) for part in pixels.split(BATCH)])
        return torch.nn.functional.normalize(features.float()) @ weight.T

    exported, quantised = onnx_towers(model.visual, model.visual.image_size[0], bench.work)
    contenders = {
        "ours": partial(atprompt.load(backbone, device="cpu").logits, files, names),
        "autocast": in_bf16(partial(by_hand, model.visual)),  # around all batches, so that weights are cast once
        "compiled": partial(by_hand, compiled_image_tower(bench)),
        "onnx": partial(by_hand, exported),
        "onnx_int8": partial(by_hand, quantised),
    }
    if has_int8():
        contenders["ours_int8"] = partial(atprompt.load(backbone, "int8", device="cpu").logits, files, names)
    times = bench.race(contenders)
    yield row(f"`predict`, {len(files)} files to logits", times)
    if "ours_int8" in times:
        yield row("The same in int8", times, "ours_int8")


def peers(bench):
    for rows in (text, image, predict):
        yield from rows(bench)
