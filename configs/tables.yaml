# The papers' tables. A row is a trainer with settings; `quoted` is its method and variant in paper-results.csv.
# In the last two tables it may instead be a method of successor-results.csv.
# A row without a trainer is only quoted. `flags` are cells that disagree with the paper's own other numbers.

names:  # in tables for a paper, where they are not those of the classes
  average: Average
  oxford_flowers: Flowers102
  dtd: DTD
  imagenetv2: ImageNet-V2
  imagenet_sketch: ImageNet-Sketch
  imagenet_a: ImageNet-A
  imagenet_r: ImageNet-R
  ZeroshotCLIP: Zero-shot CLIP
  ZeroshotCLIP2: Zero-shot CLIP ensemble
  MMRLpp: MMRL++
  CLIPLoRA: CLIP-LoRA
  TwoStage: 2SFS
  LinearProbe: Linear probe

shared:
  eleven: &eleven [imagenet, caltech101, oxford_pets, stanford_cars, oxford_flowers, food101, fgvc_aircraft, sun397, dtd, eurosat, ucf101]
  variants: &variants [imagenet, imagenetv2, imagenet_sketch, imagenet_a, imagenet_r]
  transfer_rows: &transfer_rows
    - {trainer: CoOp, quoted: coop baseline}
    - {trainer: ATPCoOp, quoted: coop atprompt}
    - {trainer: CoCoOp, quoted: cocoop baseline}
    - {trainer: ATPCoCoOp, quoted: cocoop atprompt}
    - {trainer: MaPLe, quoted: maple baseline}
    - {trainer: ATPMaPLe, quoted: maple atprompt}
  coop: &coop {trainer: CoOp, quoted: coop baseline}
  cocoop: &cocoop {trainer: CoCoOp, quoted: cocoop baseline}
  aapl: &aapl {trainer: AAPL, quoted: aapl default}
  clip: &clip {trainer: ZeroshotCLIP, quoted: clip baseline}
  blend: &blend {trainer: Blend, settings: {MODEL.BACKBONE.NAME: ViT-B/16, TRAINER.BLEND.TOWERS: []}}
  equal_weights: &equal_weights {TRAINER.AAPL.ALPHA: 1.0, TRAINER.AAPL.BETA: 1.0}

tables:
  atprompt-1:
    title: "ATPrompt, Table 1: base-to-novel generalisation"
    datasets: *eleven
    rows:
      - *coop
      - *cocoop
      - {trainer: MaPLe, quoted: maple baseline}
      - {trainer: PromptSRC, quoted: promptsrc baseline}
      - {label: ArGue, quoted: argue baseline}
      - {trainer: DePT, quoted: dept baseline}
      - {label: CoPrompt, quoted: coprompt baseline}
      - {trainer: PromptKD, quoted: promptkd baseline, transductive: true}
      - {trainer: ATPCoOp, quoted: coop atprompt}
      - {trainer: ATPCoCoOp, quoted: cocoop atprompt}
      - {trainer: ATPMaPLe, quoted: maple atprompt}
      - {trainer: ATPDePT, quoted: dept atprompt}
      - {trainer: ATPPromptKD, quoted: promptkd atprompt, transductive: true}
    flags:
      promptkd baseline stanford_cars hm: its base and novel give 83.08
      promptkd baseline ucf101 hm: its base and novel give 85.83
      promptkd atprompt food101 hm: its base and novel give 93.16
      dept baseline average hm: the release's README has 83.80, 72.89 and 77.97

  atprompt-2:
    title: "ATPrompt, Table 2: cross-dataset transfer from ImageNet"
    protocol: transfer
    datasets: *eleven
    rows: *transfer_rows
    flags:
      cocoop atprompt average accuracy: its cells give 66.12; 66.59 is the mean with ImageNet
      maple atprompt average accuracy: its cells give 66.39, or 66.78 with ImageNet

  atprompt-3:
    title: "ATPrompt, Table 3: searched attributes, in part"
    protocol: search
    datasets: [imagenet, caltech101, oxford_pets, stanford_cars, oxford_flowers, food101]
    seeds: [1]
    rows: [{trainer: AttributeSearch}]

  atprompt-4:
    title: "ATPrompt, Table 4: domain generalisation from ImageNet"
    protocol: transfer
    datasets: *variants
    rows: *transfer_rows

  atprompt-5:
    title: "ATPrompt, Table 5: position of the class token"
    datasets: [imagenet]
    rows:
      - {label: Front, trainer: ATPCoOp, quoted: "coop atprompt:class_front", settings: {TRAINER.COOP.CLASS_TOKEN_POSITION: front}}
      - {label: Middle, trainer: ATPCoOp, quoted: "coop atprompt:class_middle", settings: {TRAINER.COOP.CLASS_TOKEN_POSITION: middle}}
      - {label: End, trainer: ATPCoOp, quoted: "coop atprompt:class_end"}

  atprompt-6:
    title: "ATPrompt, Table 6: attribute tokens in the deep version"
    datasets: [imagenet]
    rows:
      - {label: Retain all, trainer: ATPMaPLe, quoted: "maple atprompt:deep_retain"}
      - {label: Partial drop, trainer: ATPMaPLe, quoted: "maple atprompt:deep_partial_drop", settings: {TRAINER.ATPROMPT.DROP: partial}}
      - {label: Full drop, trainer: ATPMaPLe, quoted: "maple atprompt:deep_full_drop", settings: {TRAINER.ATPROMPT.DROP: full}}

  atprompt-7:
    title: "ATPrompt, Table 7: order of the attributes"
    datasets: [imagenet]
    rows:
      - {label: "shape, color", trainer: ATPCoOp, quoted: "coop atprompt:shape+color", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [shape, color]}}
      - {label: "color, shape", trainer: ATPCoOp, quoted: "coop atprompt:color+shape", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [color, shape]}}
      - {label: "size, habitat", trainer: ATPCoOp, quoted: "coop atprompt:size+habitat", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [size, habitat]}}
      - {label: "habitat, size", trainer: ATPCoOp, quoted: "coop atprompt:habitat+size", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [habitat, size]}}
    flags:
      "coop atprompt:habitat+size imagenet hm": its base and novel give 73.17

  atprompt-8:
    title: "ATPrompt, Table 8: choice of attributes"
    datasets: *eleven
    average_only: true
    rows:
      - {label: "Common: shape, size", trainer: ATPCoOp, quoted: "coop atprompt:common:shape+size", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [shape, size]}}
      - {label: "Common: color, texture", trainer: ATPCoOp, quoted: "coop atprompt:common:color+texture", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [color, texture]}}
      - {label: "Irrelevant: plane, engines", trainer: ATPCoOp, quoted: "coop atprompt:irrelevant:plane+engines", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [plane, engines]}}
      - {label: "Irrelevant: football, sport", trainer: ATPCoOp, quoted: "coop atprompt:irrelevant:football+sport", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [football, sport]}}
      - {label: Searched, trainer: ATPCoOp, quoted: "coop atprompt:searched"}

  atprompt-9:
    title: "ATPrompt, Table 9: more orders of attributes"
    datasets: [imagenet]
    rows:
      - {label: "shape, color", trainer: ATPCoOp, quoted: "coop atprompt:shape+color", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [shape, color]}}
      - {label: "color, shape", trainer: ATPCoOp, quoted: "coop atprompt:color+shape", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [color, shape]}}
      - {label: "size, habitat", trainer: ATPCoOp, quoted: "coop atprompt:size+habitat", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [size, habitat]}}
      - {label: "habitat, size", trainer: ATPCoOp, quoted: "coop atprompt:habitat+size", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [habitat, size]}}
      - {label: "material, function", trainer: ATPCoOp, quoted: "coop atprompt:material+function", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [material, function]}}
      - {label: "function, material", trainer: ATPCoOp, quoted: "coop atprompt:function+material", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [function, material]}}
      - {label: "growth, season", trainer: ATPCoOp, quoted: "coop atprompt:growth+season", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [growth, season]}}
      - {label: "season, growth", trainer: ATPCoOp, quoted: "coop atprompt:season+growth", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [season, growth]}}
      - {label: "color, size, shape", trainer: ATPCoOp, quoted: "coop atprompt:color+size+shape", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [color, size, shape]}}
      - {label: "shape, size, color", trainer: ATPCoOp, quoted: "coop atprompt:shape+size+color", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [shape, size, color]}}
      - {label: "habitat, size, shape", trainer: ATPCoOp, quoted: "coop atprompt:habitat+size+shape", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [habitat, size, shape]}}
      - {label: "habitat, shape, size", trainer: ATPCoOp, quoted: "coop atprompt:habitat+shape+size", settings: {TRAINER.ATPROMPT.ATTRIBUTES: [habitat, shape, size]}}
      - {label: Searched, trainer: ATPCoOp, quoted: "coop atprompt:searched"}
    flags:
      "coop atprompt:habitat+size imagenet hm": its base and novel give 73.17

  atprompt-10:
    title: "ATPrompt, Table 10: placement of the attributes"
    datasets: [imagenet]
    rows:
      - *coop
      - {label: Interval, trainer: ATPCoOp, quoted: "coop atprompt:interval"}
      - {label: Adjacent-front, trainer: ATPCoOp, quoted: "coop atprompt:adjacent_front", settings: {TRAINER.ATPROMPT.PLACEMENT: adjacent_front}}
      - {label: Adjacent-middle, trainer: ATPCoOp, quoted: "coop atprompt:adjacent_middle", settings: {TRAINER.ATPROMPT.PLACEMENT: adjacent_middle}}
      - {label: Adjacent-end, trainer: ATPCoOp, quoted: "coop atprompt:adjacent_end", settings: {TRAINER.ATPROMPT.PLACEMENT: adjacent_end}}
      - {label: Separate, trainer: ATPCoOp, quoted: "coop atprompt:separate", settings: {TRAINER.ATPROMPT.PLACEMENT: separate}}

  atprompt-11:
    title: "ATPrompt, Table 11: searched attributes"
    protocol: search
    datasets: *eleven
    seeds: [1]
    rows: [{trainer: AttributeSearch}]

  atprompt-12:
    title: "ATPrompt, Table 12: initialisation"
    datasets: [imagenet]
    rows:
      - label: a photo of a
        trainer: ATPCoOp
        quoted: "coop atprompt:init_phrase"
        settings: {TRAINER.COOP.CTX_INIT: a photo of a, TRAINER.ATPROMPT.N_ATT: 2}
      - {label: Random normal, trainer: ATPCoOp, quoted: "coop atprompt:init_normal"}

  atprompt-13:
    title: "ATPrompt, Table 13: weights after 20 epochs of search"
    protocol: search
    datasets: [caltech101]
    seeds: [1]
    rows: [{trainer: AttributeSearch, settings: {OPTIM.MAX_EPOCH: 20}}]
    weights:
      (shape): 0.298
      (color): 0.004
      (material): 0.002
      (function): 0.002
      (size): 0.003
      (shape, color): 0.003
      (shape, material): 0.006
      (shape, function): 0.000
      (shape, size): 0.565
      (color, material): 0.000
      (color, function): 0.001
      (color, size): 0.005
      (material, function): 0.000
      (material, size): 0.002
      (function, size): 0.002
      (shape, color, material): 0.002
      (shape, color, function): 0.002
      (shape, color, size): 0.000
      (shape, material, function): 0.001
      (shape, material, size): 0.085
      (shape, function, size): 0.001
      (color, material, function): 0.001
      (color, material, size): 0.000
      (color, function, size): 0.002
      (material, function, size): 0.001
      (shape, color, material, function): 0.001
      (shape, color, material, size): 0.001
      (shape, color, function, size): 0.001
      (shape, material, function, size): 0.005
      (color, material, function, size): 0.001
      (shape, color, material, function, size): 0.001

  atprompt-fig5:
    title: "ATPrompt, Figure 5: soft token length"
    datasets: [imagenet]
    axis: Soft tokens per block
    rows:
      - {label: Length 1, trainer: ATPCoOp, x: 1, settings: {TRAINER.COOP.N_CTX: 1}}
      - {label: Length 2, trainer: ATPCoOp, x: 2, settings: {TRAINER.COOP.N_CTX: 2}}
      - {label: Length 3, trainer: ATPCoOp, x: 3, settings: {TRAINER.COOP.N_CTX: 3}}
      - {label: Length 4, trainer: ATPCoOp, x: 4, settings: {TRAINER.COOP.N_CTX: 4}}
      - {label: Length 5, trainer: ATPCoOp, x: 5, settings: {TRAINER.COOP.N_CTX: 5}}
      - {label: Length 6, trainer: ATPCoOp, x: 6, settings: {TRAINER.COOP.N_CTX: 6}}
      - {label: Length 7, trainer: ATPCoOp, x: 7, settings: {TRAINER.COOP.N_CTX: 7}}
      - {label: Length 8, trainer: ATPCoOp, x: 8, settings: {TRAINER.COOP.N_CTX: 8}}
      - {label: Length 9, trainer: ATPCoOp, x: 9, settings: {TRAINER.COOP.N_CTX: 9}}
      - {label: Length 10, trainer: ATPCoOp, x: 10, settings: {TRAINER.COOP.N_CTX: 10}}

  aapl-1:
    title: "AAPL, Table 1: against CoCoOp with augmentation"
    datasets: *eleven
    average_only: true
    rows:
      - *coop
      - *cocoop
      - {label: CoCoOp with augmentation, trainer: CoCoOp, quoted: cocoop augmented, settings: {TRAINER.COCOOP.AUGMENT: true}}
      - *aapl
    flags:
      coop baseline average hm: its base and novel give 71.66
      cocoop augmented average hm: its base and novel give 74.84
      aapl default average hm: Table 2 has 80.27, 72.17 and 76.01, which match its cells

  aapl-2:
    title: "AAPL, Table 2: base-to-novel generalisation"
    datasets: *eleven
    rows: [*clip, *coop, *cocoop, *aapl]

  aapl-3:
    title: "AAPL, Table 3: cross-dataset transfer from ImageNet"
    protocol: transfer
    datasets: *eleven
    rows: [*coop, *cocoop, *aapl]
    flags:
      cocoop baseline food101 accuracy: ATPrompt's Table 2 has 86.06

  aapl-4:
    title: "AAPL, Table 4: domain generalisation from ImageNet"
    protocol: transfer
    datasets: *variants
    rows: [*clip, *coop, *cocoop, *aapl]

  aapl-5:
    title: "AAPL, Table 5: triplet and AdTriplet loss (HM)"
    datasets: *eleven
    hm_only: true
    rows:
      - {label: Triplet, trainer: AAPL, quoted: aapl triplet, settings: {<<: *equal_weights, TRAINER.AAPL.LOSS: triplet}}
      - {label: AdTriplet, trainer: AAPL, quoted: aapl adtriplet, settings: *equal_weights}
    flags:
      aapl adtriplet caltech101 hm: Table 6 has 95.87
      aapl adtriplet eurosat hm: Table 6 has 64.15
      aapl adtriplet average hm: Table 6 has 74.97

  aapl-6:
    title: "AAPL, Table 6: good and bad augmentations (HM)"
    datasets: *eleven
    hm_only: true
    rows:
      - &all_augs {label: All, trainer: AAPL, quoted: aapl all_augs, settings: *equal_weights}
      - {label: Good, trainer: AAPL, quoted: aapl good_augs, settings: {<<: *equal_weights, TRAINER.AAPL.AUGMENTATIONS: [good]}}
      - {label: Bad, trainer: AAPL, quoted: aapl bad_augs, settings: {<<: *equal_weights, TRAINER.AAPL.AUGMENTATIONS: [bad]}}

  aapl-7:
    title: "AAPL, Table 7: weighted random sampling (HM)"
    datasets: [stanford_cars, sun397, dtd, eurosat]
    hm_only: true
    rows:
      - *all_augs
      - {label: Weighted, trainer: AAPL, quoted: aapl wrs, settings: {<<: *equal_weights, TRAINER.AAPL.WEIGHTED_SAMPLING: true}}

  aapl-fig5:
    title: "AAPL, Figure 5: two or four constraints"
    datasets: *eleven
    rows:
      - {label: Constraints-2, trainer: AAPL, settings: {TRAINER.AAPL.CONSTRAINTS: 2}}
      - {label: Constraints-4, trainer: AAPL}

  base2new:
    title: Base-to-novel generalisation
    datasets: *eleven
    also_quotes: [atprompt-1, aapl-2]
    rows:
      - *clip
      - *coop
      - {trainer: ATPCoOp, quoted: coop atprompt}
      - *cocoop
      - {trainer: MaPLe, quoted: maple baseline}
      - {trainer: ATPMaPLe, quoted: maple atprompt}
      - {trainer: PromptSRC, quoted: promptsrc baseline}
      - {trainer: DePT, quoted: dept baseline}
      - {trainer: PromptKD, quoted: promptkd baseline, transductive: true}
      - {trainer: CLIPLoRA}
      - {label: CLIPLoRA rerun by others, quoted: "clip_lora:rerun"}
      - {trainer: TwoStage, quoted: 2sfs}
      - {trainer: MMRLpp, quoted: mmrlpp}
      - {label: MMRLpp rerun by others, quoted: "mmrlpp:rerun", told_half: true}
      - {trainer: ATPMMRLpp}
      - *blend
    flags:
      promptkd baseline stanford_cars hm: its base and novel give 83.08
      promptkd baseline ucf101 hm: its base and novel give 85.83
      dept baseline average hm: the release's README has 83.80, 72.89 and 77.97

  fewshot:
    title: Few-shot accuracy
    protocol: fewshot
    datasets: *eleven
    shots: [1, 2, 4, 8, 16]
    rows:
      - {trainer: LinearProbe, quoted: linear_probe}
      - {label: LinearProbe rerun by others, quoted: "linear_probe:rerun", only_shots: [1, 4, 16]}
      - {trainer: CoOp, quoted: coop}
      - {trainer: ATPCoOp}
      - {trainer: MaPLe, quoted: maple}
      - {trainer: PromptSRC, quoted: promptsrc}
      - {trainer: CLIPLoRA, quoted: clip_lora}
      - {trainer: TwoStage}
      - {trainer: MMRLpp}
      - *blend
    flags:
      maple average accuracy at 4 shots: its cells give 75.75
