//! `--log-format json`.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::harness::*;

/// Fails unless each line is a flat object with the keys that all lines have.
fn lines(log: &str) -> Result<Vec<Value>> {
    let parse = |line: &str| {
        let fields: BTreeMap<String, Value> = serde_json::from_str(line).with_context(|| line.to_owned())?;
        ensure!(fields.values().all(|value| !value.is_object() && !value.is_array()), "not flat: {line}");
        ensure!(["timestamp", "level", "message"].iter().all(|key| fields.contains_key(*key)), "lacks a key: {line}");
        Ok(json!(fields))
    };
    log.lines().map(parse).collect()
}

#[test]
fn each_line_is_one_flat_object_and_holds_no_secret() -> Result<()> {
    sandbox(|sandbox| {
        let mut driver =
            sandbox.driver().env("STOWAGE_LOG_FORMAT", " JSON\r\n").flags(["--log-level=debug"]).start()?;
        let mut new = NewVolume::new("two\n\"lines\"", Kind::Directory);
        new.request.secrets.insert("password".into(), "hunter2".into());
        driver.create_with(new)?;
        let refusal = driver.get(&Volume::with_id("missing", Kind::Directory)).expect_err("there is no such volume");
        driver.terminate()?;

        let log = driver.log()?;
        assert!(!log.contains("hunter2"), "{log}");
        let mut calls: Vec<_> = lines(&log)?.into_iter().filter(|line| line["method"].is_string()).collect();
        for call in calls.iter_mut().filter_map(Value::as_object_mut) {
            assert!(call.remove("ms").is_some_and(|ms| ms.is_u64()) && call.remove("timestamp").is_some(), "{log}");
        }
        let expected = json!([
            { "level": "INFO", "message": "call answered", "method": "CreateVolume", "subject": "two\n\"lines\"", "code": "Ok" },
            {
                "level": "WARN", "message": "call failed", "method": "ControllerGetVolume", "subject": "missing",
                "code": "NotFound", "error": refusal.message(),
            },
        ]);
        assert_eq!(json!(calls), expected);
        Ok(())
    })
}

#[test]
fn a_refusal_to_start_is_a_line_too() -> Result<()> {
    sandbox(|sandbox| {
        let (status, log) = sandbox.driver().flags(["--log-format=json", "--peers=127.0.0.1"]).run_to_exit()?;

        let [line] = &lines(&log)?[..] else { bail!("not one line: {log}") };
        assert_eq!((status.code(), &line["level"]), (Some(1), &json!("ERROR")));
        assert!(line["error"].as_str().is_some_and(|error| error.contains("give --peer-secret-file")), "{log}");
        Ok(())
    })
}
