# Eight hosts of eight GPUs, linked as if each stood in another region: 64 ranks.
# The figures are those of DT-FM (github.com/DS3Lab/DT-FM; Yuan et al., NeurIPS 2022), which adds each
# delay at both ends, as this does. The hosts need root or sudo for tc, and a kernel with netem.
name: eight-regions
workdir: examples
run: python all_reduce.py
cluster: {mode: per-gpu}
ssh:
  user: ubuntu
  hosts:
    - {host: gpu1, gpus: 8, site: oregon}
    - {host: gpu2, gpus: 8, site: virginia}
    - {host: gpu3, gpus: 8, site: ohio}
    - {host: gpu4, gpus: 8, site: tokyo}
    - {host: gpu5, gpus: 8, site: seoul}
    - {host: gpu6, gpus: 8, site: london}
    - {host: gpu7, gpus: 8, site: frankfurt}
    - {host: gpu8, gpus: 8, site: ireland}
  network:
    delay_ms: 10   # between two hosts of one site, should you add more
    rate_gbit: 2
    links:
      - {sites: [oregon, virginia], delay_ms: 67, rate_gbit: 0.79}
      - {sites: [oregon, ohio], delay_ms: 49, rate_gbit: 1.1}
      - {sites: [oregon, tokyo], delay_ms: 96, rate_gbit: 0.523}
      - {sites: [oregon, seoul], delay_ms: 124, rate_gbit: 0.46}
      - {sites: [oregon, london], delay_ms: 136, rate_gbit: 0.42}
      - {sites: [oregon, frankfurt], delay_ms: 143, rate_gbit: 0.404}
      - {sites: [oregon, ireland], delay_ms: 124, rate_gbit: 0.482}
      - {sites: [virginia, ohio], delay_ms: 11, rate_gbit: 1.12}
      - {sites: [virginia, tokyo], delay_ms: 143, rate_gbit: 0.524}
      - {sites: [virginia, seoul], delay_ms: 172, rate_gbit: 0.5}
      - {sites: [virginia, london], delay_ms: 76, rate_gbit: 1.16}
      - {sites: [virginia, frankfurt], delay_ms: 90, rate_gbit: 1.02}
      - {sites: [virginia, ireland], delay_ms: 67, rate_gbit: 1.05}
      - {sites: [ohio, tokyo], delay_ms: 130, rate_gbit: 0.694}
      - {sites: [ohio, seoul], delay_ms: 159, rate_gbit: 0.529}
      - {sites: [ohio, london], delay_ms: 86, rate_gbit: 1.05}
      - {sites: [ohio, frankfurt], delay_ms: 99, rate_gbit: 0.799}
      - {sites: [ohio, ireland], delay_ms: 77, rate_gbit: 1.14}
      - {sites: [tokyo, seoul], delay_ms: 34, rate_gbit: 1.1}
      - {sites: [tokyo, london], delay_ms: 210, rate_gbit: 0.366}
      - {sites: [tokyo, frankfurt], delay_ms: 223, rate_gbit: 0.36}
      - {sites: [tokyo, ireland], delay_ms: 199, rate_gbit: 0.465}
      - {sites: [seoul, london], delay_ms: 238, rate_gbit: 0.342}
      - {sites: [seoul, frankfurt], delay_ms: 235, rate_gbit: 0.358}
      - {sites: [seoul, ireland], delay_ms: 228, rate_gbit: 0.335}
      - {sites: [london, frankfurt], delay_ms: 14, rate_gbit: 1.14}
      - {sites: [london, ireland], delay_ms: 12, rate_gbit: 1.09}
      - {sites: [frankfurt, ireland], delay_ms: 24, rate_gbit: 1.08}
