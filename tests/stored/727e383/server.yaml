server: {model: tiny, engine: tgi, runtime: process, environment: ["SCRIPTED=--ttft-ms 150"]}
