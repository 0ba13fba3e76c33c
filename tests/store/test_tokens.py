"""Tokens for one attempt's folder, from the user's own keys or from the issuer that `setup aws` makes."""

import json
import os
from datetime import datetime, timedelta

import pytest

import orchestrator
from orchestrator.store.base import TOKEN_EXPIRES_AT, NoStoreAccess, StoreUnavailable
from orchestrator.store.commands import CommandAddress
from orchestrator.store.opening import open_store
from orchestrator.store.records import utc_now
from orchestrator.store.s3_tokens import ISSUER, issuer_parameter
from orchestrator_providers.aws.policies import machine_policy, user_policy
from tests.fakes.aws import ACCOUNT

BUCKET = f"orchestrate-{ACCOUNT}"
RUNS = f"s3://{BUCKET}/runs"
OLD_CHECKPOINT = "attempts/0001/checkpoints/0000000005/manifest.json"


def with_sso(url):
    return open_store(url, {**os.environ, "AWS_ACCESS_KEY_ID": "ASIASSOLOGIN", "AWS_SESSION_TOKEN": "sso"})


def issuers_key(aws):
    reply = aws.client("ssm").get_parameter(Name=issuer_parameter(BUCKET), WithDecryption=True)["Parameter"]
    assert reply["Type"] == "SecureString"
    return json.loads(reply["Value"])


def issuers_key_ids(aws):
    return [key["AccessKeyId"] for key in aws.client("iam").list_access_keys(UserName=ISSUER)["AccessKeyMetadata"]]


def set_up_again():
    said = []
    orchestrator.setup("aws", say=said.append)
    return "\n".join(said)


def issuer_check():
    (check,) = (check for check in orchestrator.doctor().checks if check.subject == "aws token issuer")
    return check


@pytest.mark.parametrize("opened", [open_store, with_sso], ids=["an IAM user", "SSO"])
def test_a_token_reads_its_run_writes_its_attempt_and_prunes_old_checkpoints(aws, opened):
    for run in ("own", "other"):
        open_store(f"{RUNS}/{run}").put_many({"bundle/task.json": b"task", OLD_CHECKPOINT: b"old"})
    machine = {"AWS_ENDPOINT_URL": aws.url, **opened(f"{RUNS}/own").grant(7200, 2)}
    own, other = open_store(f"{RUNS}/own", machine), open_store(f"{RUNS}/other", machine)
    own.put("attempts/0002/heartbeat.json", b"{}")
    own.delete(OLD_CHECKPOINT)
    assert list(own.list("")) == ["attempts/0002/heartbeat.json", "bundle/task.json"]
    assert (own.get("bundle/task.json"), own.get("announced")) == (b"task", None)
    for call, *arguments in (
        (other.get, "bundle/task.json"),
        (other.delete, OLD_CHECKPOINT),
        (open_store(RUNS, machine).list, ""),
        (own.put, "bundle/code.zip", b""),
        (own.put, "announced", b""),
        (own.put, CommandAddress.new(3, 0).key, b"{}"),
        (other.put, CommandAddress.new(1, 0).key, b"{}"),
        (own.put, "control/0001/token-0002.json", b"{}"),
        (own.put, OLD_CHECKPOINT, b"forged"),
        (own.put, "attempts/0003/outcome.json", b"{}"),
        (own.delete, "attempts/0001/result/files/checkpoints/weights"),
    ):
        with pytest.raises(StoreUnavailable, match="AccessDenied"):
            call(*arguments)
    with pytest.raises(NoStoreAccess, match="temporary"):
        own.grant(7200, 2)


def test_an_sso_login_gets_36_hours_and_the_issuers_key_goes_nowhere(aws):
    grant = with_sso(f"{RUNS}/own").grant(10**7, 1)
    left = datetime.fromisoformat(grant[TOKEN_EXPIRES_AT]) - utc_now()
    assert timedelta(hours=35.9) < left <= timedelta(hours=36)
    key = issuers_key(aws)
    for secret in (key["access_key_id"], key["secret_access_key"]):
        assert secret not in json.dumps([grant, aws.said])
    (machines_may_read,) = (statement["Resource"] for statement in machine_policy(ACCOUNT)["Statement"])
    assert not issuer_parameter(BUCKET).startswith(machines_may_read.partition("parameter")[2].rstrip("*"))


def test_the_root_user_gets_a_long_token_from_the_issuer(aws, monkeypatch):
    make_token = aws._GetFederationToken

    def short_for_root(request, form, region):
        aws.longest_token_s = 3600 if "AKIAUSERTESTING" in request.headers["Authorization"] else 36 * 3600
        return make_token(request, form, region)

    monkeypatch.setattr(aws, "_GetFederationToken", short_for_root)
    grant = open_store(f"{RUNS}/own").grant(36000, 1)
    assert datetime.fromisoformat(grant[TOKEN_EXPIRES_AT]) - utc_now() > timedelta(hours=9.9)


def test_the_issuer_is_found_in_the_buckets_region_whatever_the_users_is(aws):
    aws.client("s3").delete_bucket(Bucket=BUCKET)
    aws.client("ssm").delete_parameter(Name=issuer_parameter(BUCKET))
    orchestrator.setup("aws", regions=["us-east-2"], say=lambda line: None)
    assert TOKEN_EXPIRES_AT in with_sso(f"{RUNS}/own?region=us-east-1").grant(7200, 1)


@pytest.mark.parametrize(
    ("url", "denied", "said"),
    [
        ("s3://absent/runs/own", "", "no user issues tokens for s3://absent; run `orchestrate setup aws`"),
        (f"s3://{BUCKET}/elsewhere/own", "", f"only for s3://{BUCKET}/runs/; use a store in that folder"),
        (f"{RUNS}/own", "ssm:GetParameter", "you may not read the key .* the policy that it prints"),
    ],
)
def test_a_login_that_can_get_no_token_is_told_why(aws, url, denied, said):
    aws.denied = {denied}
    with pytest.raises(NoStoreAccess, match=said):
        with_sso(url).grant(7200, 1)


def test_setup_keeps_a_key_that_works_and_removes_one_that_a_cut_off_setup_has_left(aws):
    key = issuers_key(aws)
    aws.client("iam").create_access_key(UserName=ISSUER)
    for _ in range(2):
        set_up_again()
    assert (issuers_key(aws), issuers_key_ids(aws)) == (key, [key["access_key_id"]])


@pytest.mark.parametrize("loss", ["parameter deleted", "parameter damaged", "key deleted", "key deactivated"])
def test_doctor_finds_an_issuer_that_does_not_work_and_setup_mends_it(aws, loss):
    iam, ssm, name = aws.client("iam"), aws.client("ssm"), issuer_parameter(BUCKET)
    assert issuer_check().result == "ok"
    old = {"UserName": ISSUER, "AccessKeyId": issuers_key(aws)["access_key_id"]}
    iam.create_access_key(UserName=ISSUER)
    {
        "parameter deleted": lambda: ssm.delete_parameter(Name=name),
        "parameter damaged": lambda: ssm.put_parameter(Name=name, Value="{", Type="SecureString", Overwrite=True),
        "key deleted": lambda: iam.delete_access_key(**old),
        "key deactivated": lambda: iam.update_access_key(**old, Status="Inactive"),
    }[loss]()
    check = issuer_check()
    assert (check.result, "setup aws" in check.fix) == ("warning", True)
    set_up_again()
    assert (issuer_check().result, issuers_key_ids(aws)) == ("ok", [issuers_key(aws)["access_key_id"]])


def test_setup_goes_on_in_an_organization_that_forbids_iam_users(aws):
    aws.denied = {"iam:CreateUser"}
    said = set_up_again()
    assert f"{ISSUER} could not be set up" in said
    assert "needs only this policy" in said


def widened(statements):
    statements = [rule if ":s3:" in str(rule["Resource"]) else rule | {"Resource": "*"} for rule in statements]
    return json.dumps({"Version": "2012-10-17", "Statement": statements})


def test_a_role_with_the_printed_policy_gets_a_token_under_motos_own_enforcement(aws, monkeypatch):
    """moto checks each signature and action. It knows no resources of SSM's or STS's, so those are widened."""
    statements = user_policy(ACCOUNT, BUCKET)["Statement"]
    parameter = f"arn:aws:ssm:*:{ACCOUNT}:parameter{issuer_parameter(BUCKET)}"
    assert {"Effect": "Allow", "Action": ["ssm:GetParameter"], "Resource": parameter} in statements
    iam = aws.client("iam")
    role = iam.create_role(RoleName="team", AssumeRolePolicyDocument="{}")["Role"]["Arn"]
    keys = aws.client("sts").assume_role(RoleArn=role, RoleSessionName="ada")["Credentials"]
    names = {"ACCESS_KEY_ID": "AccessKeyId", "SECRET_ACCESS_KEY": "SecretAccessKey", "SESSION_TOKEN": "SessionToken"}
    store = open_store(f"{RUNS}/own", {**os.environ, **{f"AWS_{name}": keys[key] for name, key in names.items()}})
    issuers = iam.get_user_policy(UserName=ISSUER, PolicyName="orchestrate")["PolicyDocument"]["Statement"]
    iam.put_user_policy(UserName=ISSUER, PolicyName="orchestrate", PolicyDocument=widened(issuers))
    aws.is_plain_moto = True

    def grant_with(statements):
        iam.put_role_policy(RoleName="team", PolicyName="team", PolicyDocument=widened(statements))
        with monkeypatch.context() as patch:
            patch.setattr("moto.settings.INITIAL_NO_AUTH_ACTION_COUNT", 0)
            return store.grant(7200, 1)

    with pytest.raises(NoStoreAccess, match="may not read"):
        grant_with([statement for statement in statements if "s3:GetBucketLocation" not in statement["Action"]])
    assert TOKEN_EXPIRES_AT in grant_with(statements)
