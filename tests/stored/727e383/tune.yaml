server: {model: tiny, engine: tgi, runtime: process, environment: ["SCRIPTED=--ttft-ms 150"]}
workload: {input_tokens: 8, output_tokens: 3, seed: 7}
load: {concurrency: 2, requests: 6, burst: true}
slo: ["ttft.p50<5s"]
matrix: {cases: [{server.environment: ["SCRIPTED=--ttft-ms 60"]}]}
