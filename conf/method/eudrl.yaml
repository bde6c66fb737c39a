_target_: offline_udrl.GCSL
horizon: true
