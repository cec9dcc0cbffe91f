server: {model: tiny, engine: tgi, runtime: process, environment: ["SCRIPTED=--ttft-ms 150"]}
workload: {input_tokens: 8, output_tokens: 3, seed: 7, turns: 2}
load: {users: 2, requests: 8}
