//! A repository in a bucket. Its keys come from restic's variables, and from no metadata service.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use reqwest::{StatusCode, Url};
use rustic_core::Id;
use rusty_s3::actions::ListObjectsV2;
use rusty_s3::{Bucket, Credentials, S3Action, UrlStyle};

use super::http::{Answer, Http};
use super::{Kind, Storage};
use crate::settings::variable;
use crate::volume::{Error, Result};

/// Each try signs anew, so this only has to cover clocks that differ.
const SIGNED_FOR: Duration = Duration::from_secs(900);
const AMAZON: &str = "s3.amazonaws.com";

pub struct S3 {
    http: Http,
    bucket: Bucket,
    credentials: Credentials,
    prefix: String,
}

impl S3 {
    pub fn new(http: Http, endpoint: &str, name: &str, prefix: &str) -> Result<Self> {
        let keys = variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY"));
        let (key, secret) =
            keys.ok_or_else(|| http.refused("it needs keys; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"))?;
        let credentials = match variable("AWS_SESSION_TOKEN") {
            Some(token) => Credentials::new_with_token(key, secret, token),
            None => Credentials::new(key, secret),
        };
        let region = match variable("AWS_DEFAULT_REGION").or_else(|| variable("AWS_REGION")) {
            Some(given) => given,
            // Even a refusal names the bucket's region, on a server that cares.
            None => {
                let headers = http.send(|client| client.head(format!("{endpoint}{name}")))?.headers;
                headers.get("x-amz-bucket-region").and_then(|it| it.to_str().ok()).unwrap_or("us-east-1").to_owned()
            }
        };
        let is_name = region.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
        let endpoint = endpoint.replace(&format!("//{AMAZON}/"), &format!("//s3.{region}.amazonaws.com/"));
        let bucket = |url| Bucket::new(url, UrlStyle::Path, name.to_owned(), region).ok();
        let bucket = Url::parse(&endpoint).ok().filter(|_| is_name).and_then(bucket);
        let bucket = bucket.ok_or_else(|| http.refused("its region has no valid name; correct AWS_DEFAULT_REGION"))?;
        Ok(Self { http, bucket, credentials, prefix: prefix.into() })
    }

    fn key(&self, kind: Kind, id: &Id) -> String {
        format!("{}{}", self.prefix, kind.path(id))
    }

    fn body(&self, answer: Answer) -> Result<Bytes> {
        if answer.status.is_success() { Ok(answer.body) } else { Err(self.refusal(&answer)) }
    }

    /// Only the error's code is passed on, since the rest may quote the request.
    fn refusal(&self, answer: &Answer) -> Error {
        let fix = match code(answer) {
            "NoSuchBucket" => "create the bucket, or correct its name",
            "InvalidAccessKeyId" => "correct AWS_ACCESS_KEY_ID",
            "SignatureDoesNotMatch" => "correct AWS_SECRET_ACCESS_KEY, or set AWS_DEFAULT_REGION",
            "AccessDenied" => {
                "check both keys and this node's clock, and let the key list, read, write and delete there"
            }
            _ => "check its address, and set AWS_DEFAULT_REGION",
        };
        self.http.refused(format!("it answers {}; {fix}", format!("{} {}", answer.status, code(answer)).trim_end()))
    }
}

fn code(answer: &Answer) -> &str {
    let found =
        str::from_utf8(&answer.body).ok().and_then(|text| Some(text.split_once("<Code>")?.1.split_once('<')?.0));
    found.filter(|code| code.len() < 64 && code.chars().all(|c| c.is_ascii_alphanumeric())).unwrap_or_default()
}

impl Storage for S3 {
    fn list(&self, kind: Kind) -> Result<Vec<(Id, u32)>> {
        let (mut found, mut list) = (Vec::new(), self.bucket.list_objects_v2(Some(&self.credentials)));
        list.with_prefix(format!("{}{}/", self.prefix, kind.folder()));
        loop {
            let body = self.body(self.http.send(|client| client.get(list.sign(SIGNED_FOR)))?)?;
            let page = ListObjectsV2::parse_response(&String::from_utf8_lossy(&body));
            let page =
                page.map_err(|_| self.http.refused("its list is not that of an S3 server; check its address"))?;
            for object in page.contents {
                let id = object.key.get(object.key.len().saturating_sub(64)..).and_then(|name| name.parse().ok());
                found.extend(id.map(|id| (id, object.size.and_then(|size| size.try_into().ok()).unwrap_or(u32::MAX))));
            }
            let Some(token) = page.next_continuation_token.filter(|token| !token.is_empty()) else { return Ok(found) };
            list.with_continuation_token(token);
        }
    }

    fn read(&self, kind: Kind, id: &Id, range: Option<Range<u32>>) -> Result<Option<Bytes>> {
        let key = self.key(kind, id);
        let get = self.bucket.get_object(Some(&self.credentials), &key);
        match self.http.get(range, |client| client.get(get.sign(SIGNED_FOR)))? {
            answer if answer.status == StatusCode::NOT_FOUND && code(&answer) == "NoSuchKey" => Ok(None),
            answer => self.body(answer).map(Some),
        }
    }

    fn write(&self, kind: Kind, id: &Id, content: Bytes) -> Result<()> {
        let key = self.key(kind, id);
        let put = self.bucket.put_object(Some(&self.credentials), &key);
        self.body(self.http.upload(&content, |client| client.put(put.sign(SIGNED_FOR)))?).map(drop)
    }

    fn remove(&self, kind: Kind, id: &Id) -> Result<()> {
        let key = self.key(kind, id);
        let delete = self.bucket.delete_object(Some(&self.credentials), &key);
        match self.http.send(|client| client.delete(delete.sign(SIGNED_FOR)))? {
            answer if code(&answer) == "NoSuchKey" => Ok(()),
            answer => self.body(answer).map(drop),
        }
    }
}
