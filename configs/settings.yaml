# The value of every key that a config leaves automatic (-1 or "auto").
#
# A rule applies when all of its `when` holds, and later rules win. `trainer` matches subclasses too, so an ATP
# trainer starts from its host's rules. ATPrompt's per-dataset values are those of its authors' reproduction guide;
# other datasets get the paper's.

# Short names for keys. `length`, `init` and `position` are each method's keys for its class soft tokens, and `steps`
# is its STEPS_PER_SHOT.
names:
  batch: DATALOADER.TRAIN_X.BATCH_SIZE
  lr: OPTIM.LR
  epochs: OPTIM.MAX_EPOCH
  template: DATASET.TEMPLATE
  attributes: TRAINER.ATPROMPT.ATTRIBUTES
  bases: TRAINER.SEARCH.BASES
  mmrl_beta: TRAINER.MMRLPP.BETA
  mmrl_lambda: TRAINER.MMRLPP.REG_WEIGHT

transfer_source: ImageNet

rules:
  - MODEL.BACKBONE.NAME: ViT-B/16
    DATASET.SUBSAMPLE_CLASSES: all
    INPUT.TRANSFORMS: [random_resized_crop, random_flip, normalize]
    INPUT.RRCROP_SCALE: [0.08, 1.0]
    TRAINER.ATPROMPT.PLACEMENT: interval
    TRAINER.ATPROMPT.DROP: none
    batch: 32
    lr: 0.002
    epochs: 10
    length: 4
    init: a photo of a
    position: end
    template: a photo of a {}.
    attributes: [color, shape]
    bases: [color, shape, size, texture, material]

  # Datasets: zero-shot templates, and ATPrompt's Table 11.
  - when: {dataset: [ImageNet, ImageNetV2, ImageNetSketch, ImageNetA, ImageNetR]}
    bases: [color, size, shape, habitat, behavior]
  - when: {dataset: Caltech101}
    attributes: [shape, size]
    bases: [shape, color, material, function, size]
  - when: {dataset: OxfordPets}
    template: a photo of a {}, a type of pet.
    attributes: [playfulness, energy]
    bases: [loyalty, affection, playfulness, energy, intelligence]
  - when: {dataset: StanfordCars}
    attributes: [luxury]
    bases: [design, engine, performance, luxury, color]
  - when: {dataset: OxfordFlowers}
    template: a photo of a {}, a type of flower.
    attributes: [color, habitat, growth]
    bases: [color, flower, habitat, growth, season]
  - when: {dataset: Food101}
    template: a photo of {}, a type of food.
    attributes: [flavor, preparation]
    bases: [flavor, texture, origin, ingredients, preparation]
  - when: {dataset: FGVCAircraft}
    template: a photo of a {}, a type of aircraft.
    attributes: [design, range]
    bases: [design, capacity, range, engines, liveries]
  - when: {dataset: SUN397}
    attributes: [function]
    bases: [architecture, environment, structure, design, function]
  - when: {dataset: DescribableTextures}
    template: "{} texture."
    attributes: [pattern, color, design]
    bases: [pattern, texture, color, design, structure]
  - when: {dataset: EuroSAT}
    template: a centered satellite photo of {}.
    attributes: [habitat]
    bases: [habitat, foliage, infrastructure, terrain, watercourse]
  - when: {dataset: UCF101}
    template: a photo of a person doing {}.
    attributes: [precision]
    bases: [precision, coordination, technique, strength, control]

  # Methods without attributes.
  - {when: {trainer: CoOp}, epochs: 200}
  - {when: {trainer: CoOp, protocol: fewshot}, length: 16, init: ""}
  - {when: {trainer: CoOp, protocol: fewshot, shots: 1}, epochs: 50}
  - {when: {trainer: CoOp, protocol: fewshot, shots: [2, 3, 4]}, epochs: 100}
  - {when: {trainer: CoOp, dataset: ImageNet}, epochs: 50}
  - {when: {trainer: CoOp, protocol: transfer}, epochs: 50}

  - {when: {trainer: CoCoOp}, batch: 1}

  - {when: {trainer: KgCoOp}, batch: 128, epochs: 100}
  - {when: {trainer: KgCoOp, dataset: DescribableTextures}, template: "a photo of a {}, a type of texture."}

  - {when: {trainer: MaPLe}, batch: 4, lr: 0.0035, epochs: 5, length: 2, TRAINER.MAPLE.PROMPT_DEPTH: 9}

  - when: {trainer: DePT}
    batch: 4
    lr: 0.0035
    length: 16
    init: ""
    TRAINER.LINEAR_PROBE.WEIGHT: 0.7
    TRAINER.LINEAR_PROBE.LR_MULT: 6.5

  - when: {trainer: PromptSRC}
    batch: 4
    lr: 0.0025
    epochs: 20
    TRAINER.PROMPTSRC.PROMPT_DEPTH_TEXT: 9
    TRAINER.PROMPTSRC.PROMPT_DEPTH_VISION: 9
    TRAINER.PROMPTSRC.GPA_MEAN: 15
    TRAINER.PROMPTSRC.GPA_STD: 1
  - when: {trainer: PromptSRC, protocol: transfer}
    TRAINER.PROMPTSRC.PROMPT_DEPTH_TEXT: 3
    TRAINER.PROMPTSRC.PROMPT_DEPTH_VISION: 3
    TRAINER.PROMPTSRC.GPA_MEAN: 6
    TRAINER.PROMPTSRC.GPA_STD: 10
  - when: {trainer: PromptSRC, protocol: fewshot}
    epochs: 50
    TRAINER.PROMPTSRC.GPA_MEAN: 30
    TRAINER.PROMPTSRC.GPA_STD: 30

  - when: {trainer: PromptKD}
    batch: 8
    lr: 0.005
    epochs: 20
    TRAINER.PROMPTKD.PROMPT_DEPTH_VISION: 9
    TRAINER.PROMPTKD.KD_WEIGHT: 1000
    TRAINER.PROMPTKD.RECIPE: fitted
  - when:
      trainer: PromptKD
      dataset: [ImageNet, ImageNetV2, ImageNetSketch, ImageNetA, ImageNetR, Caltech101, OxfordPets, StanfordCars,
        OxfordFlowers, Food101, FGVCAircraft, SUN397, DescribableTextures, EuroSAT, UCF101]
    TRAINER.PROMPTKD.RECIPE: release
  - when: {trainer: PromptKD, protocol: base2new, dataset: [FGVCAircraft, OxfordFlowers, DescribableTextures]}
    TRAINER.PROMPTKD.KD_WEIGHT: 200
  - {when: {trainer: PromptKD, protocol: transfer}, TRAINER.PROMPTKD.PROMPT_DEPTH_VISION: 3}

  - {when: {trainer: AAPL}, batch: 1, init: "", TRAINER.AAPL.ALPHA: 0.2}
  - {when: {trainer: AAPL, protocol: transfer}, TRAINER.AAPL.ALPHA: 1}

  - when: {trainer: MMRLpp}
    OPTIM.NAME: adamw
    OPTIM.WARMUP_EPOCH: 1
    INPUT.RRCROP_SCALE: [0.5, 1.0]
    batch: 4
    lr: 0.001
    mmrl_beta: 0.9
    mmrl_lambda: 1
  - {when: {trainer: MMRLpp, protocol: fewshot}, batch: 32, lr: 0.002, epochs: 100}
  - {when: {trainer: MMRLpp, dataset: ImageNet}, batch: 32, lr: 0.001, epochs: 5}
  - {when: {trainer: MMRLpp, dataset: ImageNet}, mmrl_beta: 0.9, mmrl_lambda: 0.2}
  - {when: {trainer: MMRLpp, dataset: Caltech101}, mmrl_beta: 0.6, mmrl_lambda: 3}
  - {when: {trainer: MMRLpp, dataset: OxfordPets}, mmrl_beta: 0.7, mmrl_lambda: 0.01}
  - {when: {trainer: MMRLpp, dataset: StanfordCars}, mmrl_beta: 0.7, mmrl_lambda: 6}
  - {when: {trainer: MMRLpp, dataset: OxfordFlowers}, mmrl_beta: 0.4, mmrl_lambda: 7}
  - {when: {trainer: MMRLpp, dataset: Food101}, mmrl_beta: 0.1, mmrl_lambda: 1}
  - {when: {trainer: MMRLpp, dataset: FGVCAircraft}, mmrl_beta: 0.9, mmrl_lambda: 2}
  - {when: {trainer: MMRLpp, dataset: SUN397}, mmrl_beta: 0.5, mmrl_lambda: 3}
  - {when: {trainer: MMRLpp, dataset: DescribableTextures}, mmrl_beta: 0.9, mmrl_lambda: 7}
  - {when: {trainer: MMRLpp, dataset: EuroSAT}, mmrl_beta: 0.2, mmrl_lambda: 0.01}
  - {when: {trainer: MMRLpp, dataset: UCF101}, mmrl_beta: 0.9, mmrl_lambda: 3}
  - when: {trainer: MMRLpp, protocol: transfer}
    OPTIM.WARMUP_EPOCH: 0
    batch: 32
    epochs: 1
    mmrl_beta: 0.9
    mmrl_lambda: 0.1

  # These two count steps. TwoStage is a subclass of CLIPLoRA.
  - when: {trainer: CLIPLoRA}
    OPTIM.NAME: adamw
    OPTIM.WEIGHT_DECAY: 0.01
    OPTIM.WARMUP_EPOCH: 0
    epochs: 0
    steps: 500
    lr: 0.0002
    template: a photo of a {}.
  - {when: {trainer: TwoStage}, steps: 300}

  # ATPrompt.
  - {when: {anchored: true}, init: ""}

  - {when: {trainer: ATPCoOp}, length: 2, epochs: 100}
  - {when: {trainer: ATPCoOp, dataset: ImageNet}, epochs: 10}
  - {when: {trainer: ATPCoOp, dataset: DescribableTextures}, length: 4}
  - {when: {trainer: ATPCoOp, protocol: transfer}, length: 4, epochs: 10}

  - {when: {trainer: ATPCoCoOp}, length: 2}
  - {when: {trainer: ATPCoCoOp, dataset: [StanfordCars, OxfordFlowers, EuroSAT]}, length: 6}
  - {when: {trainer: ATPCoCoOp, dataset: UCF101}, length: 4}
  - {when: {trainer: ATPCoCoOp, protocol: transfer}, length: 4, epochs: 5}

  - {when: {trainer: ATPMaPLe}, length: 4}
  - {when: {trainer: ATPMaPLe, dataset: [Caltech101, OxfordPets, OxfordFlowers, EuroSAT]}, epochs: 10}
  - {when: {trainer: ATPMaPLe, dataset: [FGVCAircraft, UCF101]}, length: 2}
  - {when: {trainer: ATPMaPLe, protocol: transfer}, length: 4}
  - {when: {trainer: MaPLe, protocol: transfer}, lr: 0.0026, epochs: 2, TRAINER.MAPLE.PROMPT_DEPTH: 3}

  - {when: {trainer: ATPDePT}, length: 4, TRAINER.LINEAR_PROBE.LR_MULT: 1}
  - {when: {trainer: ATPDePT, dataset: [OxfordPets, StanfordCars]}, length: 2}
  - when: {trainer: ATPDePT, dataset: [Caltech101, StanfordCars, DescribableTextures]}
    TRAINER.LINEAR_PROBE.WEIGHT: 0.6
  - {when: {trainer: ATPDePT, dataset: UCF101}, TRAINER.LINEAR_PROBE.WEIGHT: 0.5}

  - {when: {trainer: AttributeSearch}, DATASET.SUBSAMPLE_CLASSES: base, DATASET.NUM_SHOTS: 16}
  - {when: {trainer: AttributeSearch, dataset: ImageFolder}, DATASET.SUBSAMPLE_CLASSES: all}

  # Ours.
  - {when: {trainer: ATPBlend}, length: 2, epochs: 20}

  - when: {dataset: Digits}
    template: a photo of the digit {}.
    attributes: [shape]
    INPUT.TRANSFORMS: [random_resized_crop, normalize]
    INPUT.RRCROP_SCALE: [0.7, 1.0]
  - {when: {dataset: Digits, trainer: [CoOp, KgCoOp]}, epochs: 10, batch: 8}
