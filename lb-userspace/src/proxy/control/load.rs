//! Reads the files that a config names, and builds its sites. Nothing takes effect here.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    hash::Hash,
    io::{Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
};

use anyhow::{Context, Result, anyhow, ensure};
use atomic_write_file::{AtomicWriteFile, unix::OpenOptionsExt as _};
use hyper::header::HeaderValue;
use ring::{hmac, rand::SystemRandom};
use rustls::server::ProducesTickets;

use super::{
    pools::{self, Dialling},
    server_tls,
};
use crate::{
    config::{
        Config,
        http::{
            self as config, ClientTls, FollowSource, HeaderEdit, HeaderText, JwtKeys, RateLimit,
        },
        limits,
    },
    pool::split_table,
    proxy::{
        guard::{ApiKeys, JwtCheck, Limiter},
        live::{Destination, HeaderChange, Pool, Responses, Route, Site, SiteCounters},
        upstream::Connector,
    },
    socket_tier::files::{Files, Stamp},
};

/// In the state directory. The number is the version of its format.
const COOKIE_KEY_FILE: &str = "cookie-key.1";
const SHORTEST_SECRET: usize = 32;

pub struct Loaded {
    pub sites: BTreeMap<String, Arc<Site>>,
    pub dialling: BTreeMap<String, Dialling>,
    pub cookie_key: hmac::Key,
    pub files: Files,
}

/// Finds again whatever is still in use and has not changed. So counters, allowances, TLS sessions
/// and connections to backends all last through a reload.
#[derive(Default)]
pub struct Loader {
    state_dir: PathBuf,
    watched: Files,
    reading: Files,
    pools: Memo<String, Pool>,
    site_counters: Memo<String, SiteCounters>,
    route_counters: Memo<(String, String), Responses>,
    limiters: Memo<(String, RateLimit), Limiter>,
    splits: Memo<BTreeMap<String, u32>, Vec<u16>>,
    tickets: Memo<(String, u64), dyn ProducesTickets>,
    connectors: Memo<(ClientTls, Vec<Stamp>), Connector>,
    jwt: Memo<(config::Jwt, Stamp), JwtCheck>,
    api_keys: Memo<(PathBuf, Stamp), ApiKeys>,
}

struct Memo<K, V: ?Sized>(HashMap<K, Weak<V>>);

impl Loader {
    pub fn new(state_dir: &Path) -> Self {
        Self { state_dir: state_dir.into(), ..Self::default() }
    }

    pub fn load(&mut self, config: &Config) -> Result<Loaded> {
        self.reading = Files::default();
        let mut dialling = BTreeMap::new();
        for name in config.pools.keys() {
            let pool = self.dialling(name, config).with_context(|| format!("pool.{name}"))?;
            dialling.insert(name.clone(), pool);
        }
        let mut sites = BTreeMap::new();
        for (name, site) in &config.sites {
            let site = self.site(name, site, &dialling).with_context(|| format!("http.{name}"))?;
            sites.insert(name.clone(), Arc::new(site));
        }
        let cookie_key = hmac::Key::new(hmac::HMAC_SHA256, &self.cookie_secret(config)?);
        Ok(Loaded { sites, dialling, cookie_key, files: std::mem::take(&mut self.reading) })
    }

    pub fn watch(&mut self, files: Files) {
        self.watched = files;
    }

    pub fn take_changed_file(&mut self) -> Option<PathBuf> {
        self.watched.take_change()
    }

    fn dialling(&mut self, name: &str, config: &Config) -> Result<Dialling> {
        let pool = &config.pools[name];
        if let Some(FollowSource::Server { tls, .. }) = pool.follow.as_ref().map(|it| &it.source) {
            self.connector(tls).context("follow")?;
        }
        let connector = pool.http.tls.as_ref().map(|tls| self.connector(tls));
        Ok(Dialling {
            pool: self.pools.get(name.into(), || Ok(pools::empty().into()))?,
            settings: pool.http.clone(),
            port: config.http_port(name).unwrap_or_default(),
            connector: connector.transpose().context("http.tls")?,
        })
    }

    fn connector(&mut self, tls: &ClientTls) -> Result<Arc<Connector>> {
        let paths = tls.identity.iter().flat_map(|pair| [&pair.cert, &pair.key]).chain(&tls.ca);
        let stamps = paths.map(|path| self.reading.note(path)).collect();
        self.connectors.get((tls.clone(), stamps), || Connector::load(tls).map(Arc::new))
    }

    fn site(
        &mut self,
        name: &str,
        settings: &config::Site,
        pools: &BTreeMap<String, Dialling>,
    ) -> Result<Site> {
        let (mut tls, mut admission) = (None, 0);
        if let Some(settings) = &settings.tls {
            let paths = settings.certificates.iter().flat_map(|pair| [&pair.cert, &pair.key]);
            for path in paths.chain(&settings.client_ca) {
                self.reading.note(path);
            }
            let client_ca = settings.client_ca.as_deref().map(read).transpose().context("tls")?;
            admission = server_tls::admission(settings, client_ca.as_deref());
            // A session skips the check of the client, so its ticket is good only on the same terms.
            let tickets = self.tickets.get((name.into(), admission), server_tls::tickets)?;
            tls = Some(Arc::new(server_tls::config(settings, tickets).context("tls")?));
        }
        let routes = settings.routes.iter().map(|route| {
            self.route(name, route, pools).with_context(|| format!("routes[{}]", route.name))
        });
        Ok(Site {
            routes: routes.collect::<Result<_>>()?,
            name: name.into(),
            settings: config::Site { routes: Vec::new(), ..settings.clone() },
            tls,
            admission,
            passthrough: settings
                .passthrough
                .iter()
                .map(|it| pools[&it.pool].pool.clone())
                .collect(),
            counters: self.site_counters.get(name.into(), || Ok(Arc::default()))?,
        })
    }

    fn route(
        &mut self,
        site: &str,
        settings: &config::Route,
        pools: &BTreeMap<String, Dialling>,
    ) -> Result<Route> {
        let (policy, parts) = (&settings.policy, &settings.pools);
        let mut used: Vec<_> = parts.keys().map(|name| pools[name].pool.clone()).collect();
        let destination = match used.len() {
            1 => Destination::Pool(used.remove(0)),
            _ => Destination::Split(
                self.splits.get(parts.clone(), || Ok(split_table(parts).into()))?,
                used,
            ),
        };
        let limiters = policy.rate_limits.iter().map(|rule| {
            self.limiters.get((site.into(), rule.clone()), || Ok(Limiter::new(rule).into()))
        });
        Ok(Route {
            limiters: limiters.collect::<Result<_>>()?,
            settings: settings.clone(),
            destination,
            request_headers: self.header_changes(&policy.request_headers)?,
            response_headers: self.header_changes(&policy.response_headers)?,
            jwt: policy.jwt.as_ref().map(|jwt| self.jwt(jwt)).transpose()?,
            api_keys: policy.api_keys.as_ref().map(|it| self.api_keys(&it.file)).transpose()?,
            hook_pool: policy.hook.as_ref().map(|hook| pools[&hook.pool].pool.clone()),
            responses: (self.route_counters)
                .get((site.into(), settings.name.clone()), || Ok(Arc::default()))?,
        })
    }

    fn jwt(&mut self, settings: &config::Jwt) -> Result<Arc<JwtCheck>> {
        let (JwtKeys::Public(path) | JwtKeys::Secret(path)) = &settings.keys;
        self.jwt.get((settings.clone(), self.reading.note(path)), || {
            JwtCheck::new(settings, &read(path)?).map(Arc::new).with_context(|| cannot_use(path))
        })
    }

    fn api_keys(&mut self, path: &Path) -> Result<Arc<ApiKeys>> {
        self.api_keys.get((path.into(), self.reading.note(path)), || {
            let keys = ApiKeys::parse(&String::from_utf8_lossy(&read(path)?));
            keys.map(Arc::new).with_context(|| cannot_use(path))
        })
    }

    fn header_changes(&mut self, edits: &[HeaderEdit]) -> Result<Vec<HeaderChange>> {
        let mut value = |text: &HeaderText| match text {
            HeaderText::Given(value) => anyhow::Ok(value.clone()),
            HeaderText::File(path) => {
                self.reading.note(path);
                let text = String::from_utf8_lossy(&read(path)?).replace('\u{feff}', "");
                let value = HeaderValue::from_bytes(text.trim().as_bytes());
                let mut value =
                    value.ok().context("it is not one line").context(cannot_use(path))?;
                value.set_sensitive(true);
                Ok(value)
            }
        };
        let change = |edit: &HeaderEdit| {
            Ok(match edit {
                HeaderEdit::Remove(name) => HeaderChange::Remove(name.clone()),
                HeaderEdit::Set(name, text) => HeaderChange::Set(name.clone(), value(text)?),
                HeaderEdit::Add(name, text) => HeaderChange::Add(name.clone(), value(text)?),
            })
        };
        edits.iter().map(change).collect()
    }

    fn cookie_secret(&mut self, config: &Config) -> Result<Vec<u8>> {
        if let Some(path) = &config.proxy.secret_file {
            self.reading.note(path);
            let secret = read(path).context("proxy.secret_file")?.trim_ascii().to_vec();
            ensure!(
                secret.len() >= SHORTEST_SECRET,
                "proxy.secret_file: {} could be guessed; fill it by `openssl rand -hex 32`",
                path.display()
            );
            return Ok(secret);
        }
        let mut routes = config.sites.values().flat_map(|site| &site.routes);
        if routes.all(|route| route.policy.sticky.is_none()) {
            return Ok(Vec::new());
        }
        let path = self.state_dir.join(COOKIE_KEY_FILE);
        if !path.exists() {
            create_secret(&path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        read(&path)
    }
}

impl<K: Eq + Hash, V: ?Sized> Memo<K, V> {
    fn get(&mut self, key: K, make: impl FnOnce() -> Result<Arc<V>>) -> Result<Arc<V>> {
        if let Some(found) = self.0.get(&key).and_then(Weak::upgrade) {
            return Ok(found);
        }
        if self.0.len() == self.0.capacity() {
            self.0.retain(|_, value| value.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        let made = make()?;
        self.0.insert(key, Arc::downgrade(&made));
        Ok(made)
    }
}

impl<K, V: ?Sized> Default for Memo<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(limits::FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    let most = limits::FILE_BYTES >> 20;
    ensure!(bytes.len() <= limits::FILE_BYTES, "{} is larger than {most} MiB", path.display());
    Ok(bytes)
}

fn cannot_use(path: &Path) -> String {
    format!("cannot use {}", path.display())
}

fn create_secret(path: &Path) -> Result<()> {
    let random = ring::rand::generate::<[u8; SHORTEST_SECRET]>(&SystemRandom::new());
    let secret = random.map_err(|_| anyhow!("the system gives no random bytes"))?.expose();
    let mut file = AtomicWriteFile::options().preserve_mode(false).mode(0o600).open(path)?;
    file.write_all(&secret)?;
    Ok(file.commit()?)
}
