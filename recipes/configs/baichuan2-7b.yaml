extends: baichuan-7b
vocab_size: 125696
norm_head: true
z_loss_weight: 2.0e-4
