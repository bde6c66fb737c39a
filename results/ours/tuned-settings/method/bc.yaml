_target_: offline_udrl.BC
name: Tuned BC
