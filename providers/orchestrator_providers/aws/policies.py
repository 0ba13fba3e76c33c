"""What the user and the machines are allowed to do in an AWS account."""

from typing import Any

from orchestrator.store.aws_session import bucket_policy
from orchestrator.store.s3_tokens import FEDERATED_USER, issuer_parameter
from orchestrator_providers.aws.client import NAME, OWNER_TAG, RUN_ROLE, RUN_TAG, STORE_PREFIX

Policy = dict[str, Any]


def _policy(*statements: Policy) -> Policy:
    return {"Version": "2012-10-17", "Statement": list(statements)}


def allow(actions: str, resource: str | list[str], condition: Policy | None = None) -> Policy:
    """Make a statement that allows these actions, which are separated by spaces."""
    statement: Policy = {"Effect": "Allow", "Action": actions.split(), "Resource": resource}
    if condition:
        statement["Condition"] = condition
    return statement


def trust_policy() -> Policy:
    """Let EC2's instances assume the machines' role."""
    return _policy({"Effect": "Allow", "Principal": {"Service": "ec2.amazonaws.com"}, "Action": "sts:AssumeRole"})


def machine_policy(account: str) -> Policy:
    """Let a machine take a secret by name, and list none. All machines share this policy, so it reaches no store."""
    return _policy(allow("ssm:GetParameter ssm:DeleteParameter", f"arn:aws:ssm:*:{account}:parameter/{NAME}/*"))


def run_trust_policy(account: str) -> Policy:
    """Let anyone in the account assume the run role, if a policy of their own allows it."""
    principal = {"AWS": f"arn:aws:iam::{account}:root"}
    return _policy({"Effect": "Allow", "Principal": principal, "Action": ["sts:AssumeRole", "sts:TagSession"]})


def run_policy(account: str, bucket: str) -> Policy:
    """Let a session read the run that its tag names, and not change that run's code or control records.

    It renews itself by assuming the role again. The tag is transitive, so it carries over and can't be replaced.
    """
    own_folder = f"{STORE_PREFIX}${{aws:PrincipalTag/{RUN_TAG}}}/"
    return _policy(*bucket_policy(bucket, own_folder, "attempts/"), _may_assume_the_run_role(account))


def run_role_arn(account: str) -> str:
    return f"arn:aws:iam::{account}:role/{RUN_ROLE}"


def _may_assume_the_run_role(account: str) -> Policy:
    return allow("sts:AssumeRole sts:TagSession", run_role_arn(account))


def issuer_policy(account: str, bucket: str) -> Policy:
    """Let the issuer make tokens. A token can do only what both this policy and its own allow."""
    return _policy(*bucket_policy(bucket, STORE_PREFIX, "*/attempts/"), _may_make_tokens(account))


def _may_make_tokens(account: str) -> Policy:
    return allow("sts:GetFederationToken", f"arn:aws:sts::{account}:federated-user/{FEDERATED_USER}")


def user_policy(account: str, bucket: str) -> Policy:
    """Let the user do all that is needed once `setup` has run."""
    ec2 = f"arn:aws:ec2:*:{account}"
    instance = f"{ec2}:instance/*"
    parts = [
        f"{ec2}:{kind}/*"
        for kind in ("network-interface", "security-group", "spot-instances-request", "subnet", "volume")
    ]
    return _policy(
        allow(
            "ec2:DescribeImages ec2:DescribeInstances ec2:DescribeInstanceTypeOfferings ec2:DescribeSecurityGroups "
            "ec2:DescribeRouteTables ec2:DescribeSpotPriceHistory "
            "ec2:DescribeSubnets pricing:GetProducts servicequotas:GetServiceQuota",
            "*",
        ),
        allow("ec2:RunInstances", instance, {"Null": {f"aws:RequestTag/{OWNER_TAG}": "false"}}),
        allow("ec2:RunInstances", ["arn:aws:ec2:*::image/*", "arn:aws:ec2:*::snapshot/*", *parts]),
        allow("ec2:CreateTags", [instance, f"{ec2}:volume/*"], {"StringEquals": {"ec2:CreateAction": "RunInstances"}}),
        allow(
            "ec2:GetConsoleOutput ec2:TerminateInstances", instance, {"Null": {f"aws:ResourceTag/{OWNER_TAG}": "false"}}
        ),
        allow(
            "iam:PassRole",
            f"arn:aws:iam::{account}:role/{NAME}",
            {"StringEquals": {"iam:PassedToService": "ec2.amazonaws.com"}},
        ),
        allow("iam:GetInstanceProfile", f"arn:aws:iam::{account}:instance-profile/{NAME}"),
        allow("ssm:GetParameter", "arn:aws:ssm:*::parameter/aws/service/deeplearning/*"),
        allow(
            "ssm:DeleteParameters ssm:GetParametersByPath ssm:PutParameter",
            f"arn:aws:ssm:*:{account}:parameter/{NAME}/*",
        ),
        _may_make_tokens(account),
        allow("s3:GetBucketLocation s3:ListBucketMultipartUploads", f"arn:aws:s3:::{bucket}"),
        allow("s3:ListMultipartUploadParts", f"arn:aws:s3:::{bucket}/{STORE_PREFIX}*"),
        allow("ssm:GetParameter", f"arn:aws:ssm:*:{account}:parameter{issuer_parameter(bucket)}"),
        _may_assume_the_run_role(account),
        *bucket_policy(bucket, STORE_PREFIX),
    )
