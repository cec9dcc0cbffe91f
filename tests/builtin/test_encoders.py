import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
from huggingface_hub import InferenceClient

from tests.builtin.servers import download, running
from tests.support import EMBEDDER, RERANKER

pytestmark = pytest.mark.model

KEY = "a-secret-for-tests"
TEXTS = ["Cats sleep a lot.", "Paris is the capital and the largest city of France.", "Hi"]
QUERY = "What is the capital of France?"


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    folder = tmp_path_factory.mktemp
    with (
        running(folder("embed"), "--model-id", download(EMBEDDER), "--max-concurrent-requests", 8, key=KEY) as embedder,
        running(folder("rerank"), "--model-id", download(RERANKER), "--auto-truncate", "false") as reranker,
    ):
        yield embedder, reranker


@pytest.fixture
def embedder(servers):
    return servers[0]


@pytest.fixture
def reranker(servers):
    return servers[1]


@pytest.fixture(scope="module")
def vectors(servers):
    """From transformers alone, a text at a time."""
    from transformers import AutoModel, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(download(EMBEDDER)), AutoModel.from_pretrained(download(EMBEDDER))
    means = np.array([model(**tokenizer(text, return_tensors="pt"))[0][0].mean(0).tolist() for text in TEXTS])
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_vectors_equal_transformers_alone_in_a_batch_and_side_by_side(embedder, vectors):
    def embed(text):
        return embedder.post("/embed", {"inputs": text}).json()[0]

    assert_close([embed(text) for text in TEXTS], vectors)
    assert_close(embedder.post("/embed", {"inputs": TEXTS}).json(), vectors)
    with ThreadPoolExecutor() as pool:
        assert_close(list(pool.map(embed, TEXTS)), vectors)
    assert embedder.metric("te_batch_next_size_sum") > embedder.metric("te_batch_next_size_count")


def test_openai_route_and_inference_client_give_the_same_vectors(embedder, vectors):
    reply = embedder.post("/v1/embeddings", {"input": TEXTS, "encoding_format": "base64"}).json()
    assert_close([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in reply["data"]], vectors)
    assert reply["usage"]["prompt_tokens"] == sum(map(len, embedder.post("/tokenize", {"inputs": TEXTS}).json()))
    assert_close(InferenceClient(embedder.url, token=KEY).feature_extraction(TEXTS[0]), vectors[:1])


def test_token_ids_and_dimensions(embedder, vectors):
    ids = [token["id"] for token in embedder.post("/tokenize", {"inputs": TEXTS[0]}).json()[0]]
    short = embedder.post("/embed", {"inputs": ids, "dimensions": 16}).json()
    assert_close(short, [vectors[0, :16] / np.linalg.norm(vectors[0, :16])])


def test_long_input_is_cut_to_the_trained_length_unless_told_not_to(embedder, reranker):
    assert embedder.post("/embed", {"inputs": "word " * 600}).headers["x-compute-tokens"] == "256"
    refused = embedder.post("/embed", {"inputs": "word " * 600, "truncate": False})
    assert refused.json()["error"].endswith("must have less than 256 tokens. Given: 602")
    body = {"query": QUERY, "texts": ["word " * 600]}
    assert reranker.post("/rerank", body).status_code == 422
    assert reranker.post("/rerank", body | {"truncate": True}).headers["x-compute-tokens"] == "512"


def test_rerank_scores_equal_transformers_best_first(reranker):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(download(RERANKER))
    model = AutoModelForSequenceClassification.from_pretrained(download(RERANKER))
    logits = np.array([model(**tokenizer(QUERY, text, return_tensors="pt")).logits.item() for text in TEXTS])
    ranks = reranker.post("/rerank", {"query": QUERY, "texts": TEXTS, "raw_scores": True}).json()
    assert [rank["index"] for rank in ranks] == list(np.argsort(-logits))
    assert_close([rank["score"] for rank in ranks], np.sort(logits)[::-1])
    [pair] = reranker.post("/predict", {"inputs": [QUERY, TEXTS[1]]}).json()
    assert_close(pair["score"], 1 / (1 + np.exp(-logits[1])))
    assert len(reranker.post("/predict", {"inputs": [[QUERY], [TEXTS[1]]]}).json()) == 2


@pytest.mark.parametrize(
    ("path", "body", "status", "kind"),
    [
        ("/embed", {"inputs": ""}, 400, "Empty"),
        ("/embed", {"inputs": []}, 400, "Empty"),
        ("/embed", {"inputs": ["a"] * 33}, 422, "Validation"),
        ("/embed", {"inputs": [10**9]}, 422, "Validation"),
        ("/embed", {"inputs": ["a"] * 9}, 429, "Overloaded"),
        ("/rerank", {"query": "a", "texts": ["b"]}, 424, "Backend"),
        ("/predict", {"inputs": "a"}, 424, "Backend"),
    ],
)
def test_errors_have_teis_shape(embedder, path, body, status, kind):
    reply = embedder.post(path, body)
    assert (reply.status_code, reply.json()["error_type"]) == (status, kind)


def test_details_seen_on_the_real_tei(embedder, reranker):
    assert (
        embedder.post("/embed", {"inputs": ["a"] * 33}).json()["error"]
        == "batch size 33 > maximum allowed batch size 32"
    )
    assert reranker.post("/rerank", {"query": "a", "texts": []}).json()["error"] == "`texts` cannot be empty"
    for inputs in ([], ["a", "b", "c"]):
        reply = reranker.post("/predict", {"inputs": inputs})
        assert (reply.status_code, reply.text[:21]) == (422, "Failed to deserialize")
    [tokens] = embedder.post("/tokenize", {"inputs": "Héllo wörld"}).json()
    assert [(token["start"], token["stop"]) for token in tokens] == [(None, None), (0, 6), (7, 13), (None, None)]


def test_openai_errors_are_flat(reranker):
    reply = reranker.post("/v1/embeddings", {"input": "a"})
    assert reply.json() == {"message": "Backend error: Model is not an embedding model", "code": 424, "type": "Backend"}


def test_info_tells_the_kind_of_model_and_needs_the_key(embedder, reranker):
    info = embedder.get("/info").json()
    assert (info["model_type"], info["engine"]) == ({"embedding": {"pooling": "mean"}}, "builtin")
    assert list(reranker.get("/info").json()["model_type"]) == ["reranker"]
    assert [requests.get(embedder.url + path, timeout=60).status_code for path in ("/info", "/health")] == [401, 200]
