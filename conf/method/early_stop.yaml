_target_: offline_udrl.EarlyStop
