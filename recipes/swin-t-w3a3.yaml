# VVTQ's published ImageNet recipe for Swin-T at W3A3. Its authors report 81.37% top-1. NOT REPRODUCED with lowvit.
# Add --data IMAGENET --labels FKD_LABELS --finetune FLOAT_WEIGHTS --out RUN. The published labels are EfficientNet-L2's.
model: swin_tiny_patch4_window7_224
wbits: 3
abits: 3
weight_steps: tensor
attention_steps: tensor
offsets: gelu
softmax: plain
calib: ranges
rotate: false
epochs: 150
batch_size: 512
num_crops: 4
lr: 5.0e-4
step_lr: 0.01
scale_step_grads: true
weight_decay: 1.0e-4
drop_path: 0.1
reg: true
