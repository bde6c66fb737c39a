_target_: offline_udrl.FilteredBC
name: Tuned filtered BC
learning_rate: 0.00518
weight_decay: 0.0307
fraction: 0.155
