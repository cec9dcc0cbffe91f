server: {model: tiny, engine: tgi, runtime: process, environment: ["SCRIPTED=--ttft-ms 150"]}
workload: {input_tokens: 8, output_tokens: 3, seed: 7}
load: {search: true, burst: true, concurrency: 2, requests: 6}
slo: ["ttft.p50<5s"]
