"""Which text names a sample, and that no secret comes with it."""

import string
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dltop.record import masking
from dltop.record.names import MAX_NAME, MAX_TEXT, OPENED, file_among, file_in_command

JWT = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.SECRETSECRET"
HUB_TOKEN = "hf_" + "SECRET" * 6

KEPT_WHOLE = [
    "/data/train/n0144/img_0123.JPEG",
    "/data/My Photos/summer (2)/a #1.jpg",
    "/data/a.unusual",
    "/dev/shm/cache/a.npy",
    "/data/year=2020/part-0.parquet",
    "/data/icons/a@2x.png",
    "/data/tokens/author/0.bin",
    "/data/写真/猫.png",
    "train/a.jpg",
    "../a.custom",
    "a.jpg",
    "a@2x.png",
    r"C:\data\my set\a.jpg",
    r"\\server\share\a.jpg",
    r"train\cats\a.jpg",
    "s3://bucket/my folder/a.tar",
    "gs://bucket/shard-005.tar.gz",
    "file:///data/a.tar",
    "s3://bucket/objects/413",
    "http://[::1]:8080/objects/413.jpg",
    "https://host/a%20dog.jpg",
    "hf://datasets/org/set@main/a.parquet",
    "zip://a.jpg::s3://bucket/b.zip",
    "simplecache::s3://bucket/b.tar",
    "remote:bucket/a.tar",
]
STRIPPED = {
    "https://b.s3.amazonaws.com/a.tar?X-Amz-Credential=SECRET&X-Amz-Signature=SECRET": "https://b.s3.amazonaws.com/a.tar",
    "https://host/a.tar?user=me@host.org&sig=SECRET/x.jpg": "https://host/a.tar",
    "https://host/a.tar?next=https://SECRET/b.tar": "https://host/a.tar",
    "https://host/a.tar#SECRET": "https://host/a.tar",
    "https://host/a.tar;jsessionid=SECRET": "https://host/a.tar",
    "https://host/a.tar%3Fsig%3DSECRET": "https://host/a.tar",
    "https://host/exp=1~hmac=SECRET/a.mp4": "https://host/.../a.mp4",
    "http://127.0.0.1:8080/hooks/SECRET": "http://127.0.0.1:8080/...",
    "https://me:SECRET@host/a.tar": "https://host/a.tar",
    "https://SECRET@host:8443/a.tar": "https://host:8443/a.tar",
    "ftp://me:SE@CRET@host/a.tar": "ftp://host/a.tar",
    "s3://SECRET:SECRET/SECRET+x@bucket/a.tar": "s3://...@bucket/a.tar",
    "s3://SECRET:123/SECRET@bucket/a.tar": "s3://...@bucket/a.tar",
    "zip://a.jpg::https://me:SECRET@host/b.zip?sig=SECRET": "zip://a.jpg::https://host/b.zip",
    "/vsicurl/https://me:SECRET@host/a.tif?sig=SECRET": "/vsicurl/https://host/a.tif",
    "/cache/a.jpg?sig=SECRET": "/cache/a.jpg",
    "me:SECRET@host/a.tar": "host/a.tar",
    "me@host:/data/a.tar": "host:/data/a.tar",
    f"pipe:curl -sL https://host/a.tar -H 'Authorization: Bearer {HUB_TOKEN}'": "https://host/a.tar",
    'pipe:curl -H "Referer: https://SECRET/b.tar" -u me:SECRET "https://host/a.tar?s=SECRET" || true': "https://host/a.tar",
    "pipe:AWS_SECRET_ACCESS_KEY=/SECRET/x.bin aws s3 cp s3://bucket/a.tar -": "s3://bucket/a.tar",
    "pipe:cat '/my data/a.tar' | gzip -d": "/my data/a.tar",
}
NO_NAME = [
    "",
    "RGB",
    "rb",
    "/",
    "3.14",
    "A photo of a cat, and/or a dog.",
    "either/or. Neither",
    "https://example.com/page is where I keep my SECRET",
    "https://example.com/page has my SECRET in notes.txt",
    "me@example.com",
    "www.example.com",
    "torch.float32",
    "image/jpeg; SECRET",
    "data:image/png;base64,SECRET/a.png",
    "Authorization: Bearer SECRET/a.jpg",
    "https://host",
    "https://me:SECRET",
    "https://me:SE?CRET@host/a.tar",
    "https://SE#CRET@host/a.tar",
    "postgresql://me:SECRET@host/db",
    ":s3,access_key_id=SECRET,secret_access_key=SECRET:bucket/a.tar",
    "/usr/lib/python3/site-packages/PIL/Image.py",
    "/etc/ssl/cacert.pem",
    "/proc/self/io.txt",
    "/data/shard-{000..999}.tar",
    "/data/*.jpg",
    "/data/%06d.jpg",
    "/data/a\x1b[2J.jpg",
    "/data/a\n.jpg",
    "/" + "a" * MAX_TEXT + ".jpg",
    "wJalrSECRET/K7MDENG/bPxRfiCY3xamplE",
    JWT,
    HUB_TOKEN,
]


@pytest.mark.parametrize("variable", ["x", "path"])
@pytest.mark.parametrize("text", KEPT_WHOLE)
def test_a_plain_name_is_kept_whole(variable, text):
    assert file_among([(variable, text)]) == text


@pytest.mark.parametrize(("text", "name"), STRIPPED.items())
def test_logins_queries_and_other_paths_are_stripped(text, name):
    assert file_among([("url", text)]) == name


@pytest.mark.parametrize("variable", ["x", "url"])
@pytest.mark.parametrize("text", NO_NAME)
def test_other_texts_are_no_name(variable, text):
    assert file_among([(variable, text)]) is None


@pytest.mark.parametrize(
    ("variable", "text", "is_name"),
    [
        ("filename", "see my notes.txt", False),
        (OPENED, "my photo.jpg", True),
        ("path", "and/or.Then", False),
        (OPENED, "/data/objects/413", True),
        ("file", "SECRET/SECRET", False),
        ("path", "/data/train", False),
        ("__key__", "train/000123", True),
        ("key", "000123", False),
        ("credentials_file", "/home/me/account.json", False),
        ("webhook_url", "https://host/services/SECRET", False),
        ("tokens_path", "/data/0.bin", True),
    ],
)
def test_a_variables_name_can_withhold_a_text_but_not_make_it_a_file(variable, text, is_name):
    assert file_among([(variable, text)]) == (text if is_name else None)


@pytest.mark.parametrize(
    ("texts", "name"),
    [
        ({"path": "/a/inner.jpg", "index_file": "/a/outer.csv"}, "/a/inner.jpg"),
        ({"fname": "0001.jpg", "url": "/a/shard.tar"}, "/a/shard.tar"),
        ({"path": "/tmp/x1.jpg", "source": "s3://bucket/a.jpg"}, "s3://bucket/a.jpg"),
        ({"store": "s3://bucket/train", "path": "/cache/a.jpg"}, "/cache/a.jpg"),
        ({"a": "s3://bucket/train/", "b": "s3://bucket/train/413"}, "s3://bucket/train/413"),
        ({"a": "/data/set.v2", "b": "/data/set.v2/a.jpg"}, "/data/set.v2/a.jpg"),
    ],
)
def test_the_likeliest_wins_and_then_the_innermost(texts, name):
    assert file_among(texts.items()) == name


def test_a_long_name_keeps_its_end():
    name = file_among([("path", "/folder" * 100 + "/a.jpg")])
    assert (len(name), name[:3], name[-13:]) == (MAX_NAME, "...", "/folder/a.jpg")


@pytest.mark.parametrize(
    ("words", "name"),
    [
        (["cat", "shard-005.tar"], "shard-005.tar"),
        (["cat", "/my data/a.tar"], "/my data/a.tar"),
        (["/opt/tool.bin"], None),
        (["sleep", "1.5"], None),
        ([], None),
        (["ffmpeg", "-i", "in.mp4", "-f", "wav", "/tmp/out.wav"], "in.mp4"),
        (["python", "/code/decode.py", "--input=/data/a.mp4"], "/data/a.mp4"),
        (["python", "-c", "key = 'SECRET'; open('/data/a.tar')"], None),
        (["dd", "if=/data/a.tar", "of=/tmp/b.tar"], "/data/a.tar"),
        (["curl", "-o", "/tmp/out.tar", "-u", "me:SECRET", "http://host/413.jpg"], "http://host/413.jpg"),
        (["curl", "--proxy", "http://SECRET/a.pac", "-H", "X-Key:SECRET/a.bin", "http://host/1"], "http://host/..."),
        (["tool", "--password", "SECRET.bin", "--token=/SECRET/a.json"], None),
        (["/bin/sh", "-c", "curl -s 'http://me:SECRET@host/a.tar?s=SECRET'|tar x >/tmp/b.txt"], "http://host/a.tar"),
        (["bash", "-ec", r"cat /my\ data/a.tar; /opt/tool.bin"], "/my data/a.tar"),
        (["sh", "-c", "echo 'SECRET"], None),
    ],
)
def test_the_input_of_a_command(words, name):
    assert file_in_command(words) == name


# Only the secrets have a Z, so any piece of one shows.
SECRETS = st.lists(st.sampled_from(["Z", "Z", "1", *string.punctuation]), min_size=1, max_size=8).map("".join)


@given(SECRETS, SECRETS, st.booleans(), st.sampled_from(["", "zip://b.jpg::", "/vsicurl/"]))
def test_no_piece_of_any_password_or_query_is_kept(password, query, escaped, chain):
    url = f"{chain}https://me:{quote(password, safe='') if escaped else password}@host/a.tar?{query}"
    kept = [file_among([("url", url)]), file_in_command(["curl", url]), masking.message(f"no {url} here")]
    assert "Z" not in str(kept)


@given(st.text(), st.text(st.sampled_from("a./:@?#'\"\\ -=|")) | st.text())
def test_any_text_gives_a_short_printable_name_or_none(variable, text):
    for name in (file_among([(variable, text), ("url", f"pipe:{text}")]), file_in_command(["sh", "-c", text])):
        assert name is None or (name.isprintable() and 0 < len(name) <= MAX_NAME)
