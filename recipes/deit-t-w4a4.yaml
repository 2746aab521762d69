# VVTQ's published ImageNet recipe for DeiT-T at W4A4. Its authors report 74.71% top-1. NOT REPRODUCED with lowvit.
# Add --data IMAGENET --labels FKD_LABELS --finetune FLOAT_WEIGHTS --out RUN. The published labels are EfficientNet-L2's.
model: deit_tiny_patch16_224
wbits: 4
abits: 4

# Validation takes 224 of 256 pixels, and all resizing is bilinear.
crop_pct: 0.875
interpolation: bilinear

# One step for each tensor, on weights that calibration leaves as they are.
weight_steps: tensor
attention_steps: tensor
input_steps: tensor
offsets: gelu
softmax: plain
calib: ranges
rotate: false
mix: false

# The stored labels are the only teacher.
num_crops: 4
feature_weight: 0

epochs: 150
batch_size: 512
lr: 5.0e-4
sched_on_updates: false
step_lr: 0.01  # 20 times lr, since lowvit learns a step's logarithm
scale_step_grads: true
weight_decay: 1.0e-4
drop_path: 0.1
reg: true
