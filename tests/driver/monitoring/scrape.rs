//! Reads a driver's health port.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use crate::harness::*;

/// Starts a driver that has a health port, and waits until it answers calls.
pub fn watched(sandbox: &Sandbox, settings: DriverBuilder) -> Result<(Driver, Port)> {
    let address = sandbox.free_address();
    let driver = settings.env("STOWAGE_HEALTH_LISTEN", address.to_string()).start()?;
    driver.call(proto::GetPluginInfoRequest {})?;
    Ok((driver, Port(address)))
}

pub struct Port(pub SocketAddr);

impl Port {
    /// The status and the body.
    pub fn get(&self, path: &str) -> Result<(u16, String)> {
        let (mut connection, mut answer) = (TcpStream::connect(self.0)?, String::new());
        connection.set_read_timeout(Some(Duration::from_secs(60)))?;
        connection.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
        connection.read_to_string(&mut answer)?;
        let (head, body) = answer.split_once("\r\n\r\n").context("no body")?;
        Ok((head.split(' ').nth(1).context("no status")?.parse()?, body.to_owned()))
    }

    pub fn scrape(&self) -> Result<Scrape> {
        let (status, text) = self.get("/metrics")?;
        ensure!(status == 200, "{status}: {text}");
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        let samples = lines.map(|line| Sample::parse(line).with_context(|| format!("cannot read {line:?}")));
        Ok(Scrape { samples: samples.collect::<Result<_>>()?, text })
    }

    /// For what is measured in the background.
    pub fn scrape_until(&self, holds: impl Fn(&Scrape) -> bool) -> Result<Scrape> {
        let mut last = self.scrape()?;
        let mut look = || Ok(holds(&last) || self.scrape().map(|next| last = next).map(|()| false)?);
        wait_until("a scrape is as expected", &mut look).with_context(|| last.text.clone())?;
        Ok(last)
    }
}

pub struct Scrape {
    pub text: String,
    pub samples: Vec<Sample>,
}

pub struct Sample {
    pub name: String,
    /// The values are left escaped.
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

impl Scrape {
    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Sample> {
        self.samples.iter().filter(move |sample| sample.name == name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.all(name).next().is_some()
    }

    /// The sum of the series that have these labels, or `None` if there is none.
    pub fn value(&self, name: &str, labels: &[(&str, &str)]) -> Option<i64> {
        let fits = |sample: &&Sample| labels.iter().all(|(label, value)| sample.labels[*label] == *value);
        self.all(name).filter(fits).map(|sample| sample.value as i64).reduce(|sum, value| sum + value)
    }

    /// Each series as `name{label,label}`.
    pub fn shapes(&self) -> impl Iterator<Item = String> {
        let labels = |sample: &Sample| sample.labels.keys().map(String::as_str).collect::<Vec<_>>().join(",");
        self.samples.iter().map(move |sample| format!("{}{{{}}}", sample.name, labels(sample)))
    }
}

impl Sample {
    fn parse(line: &str) -> Option<Self> {
        let (series, value) = line.rsplit_once(' ')?;
        let (name, labels) = series.trim_end_matches("\"}").split_once('{').unwrap_or((series, ""));
        let label = |pair: &str| pair.split_once("=\"").map(|(label, value)| (label.to_owned(), value.to_owned()));
        let labels = labels.split_terminator("\",").map(label).collect::<Option<_>>()?;
        Some(Self { name: name.into(), labels, value: value.parse().ok()? })
    }
}
