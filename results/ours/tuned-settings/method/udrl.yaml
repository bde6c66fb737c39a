_target_: offline_udrl.UDRL
name: Tuned UDRL
learning_rate: 0.00608
weight_decay: 0.00785
