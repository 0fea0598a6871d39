//! The responses that a later request can go on from. They are kept in memory, and each is seen only
//! with the API key that made it.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;

use super::error::{ApiError, ApiResult};
use super::keys::Tenant;

/// What a response or an item takes beside its text.
const OVERHEAD_BYTES: usize = 128;

/// A response holds only its own turn, so a conversation takes as much memory as it is long.
pub(super) struct StoredResponse {
    pub(super) previous_id: Option<String>,
    /// Items, each as JSON.
    pub(super) input: Vec<Arc<str>>,
    pub(super) output: Vec<Arc<str>>,
    /// The response as a JSON object, less its output.
    pub(super) envelope: String,
}

impl StoredResponse {
    pub(super) fn items(&self) -> impl DoubleEndedIterator<Item = &Arc<str>> {
        self.input.iter().chain(&self.output)
    }

    fn bytes(&self) -> usize {
        let items = self.items().map(|item| item.len() + OVERHEAD_BYTES);
        self.envelope.len() + OVERHEAD_BYTES + items.sum::<usize>()
    }
}

type StoreKey = (Option<blake3::Hash>, String);

#[derive(Default)]
struct Entries {
    /// Each with the time of its last use.
    by_id: HashMap<StoreKey, (Arc<StoredResponse>, u64)>,
    by_use: BTreeMap<u64, StoreKey>,
    clock: u64,
    bytes: usize,
}

impl Entries {
    fn put(&mut self, key: StoreKey, response: Arc<StoredResponse>) {
        self.clock += 1;
        self.by_use.insert(self.clock, key.clone());
        if let Some((_, used)) = self.by_id.insert(key, (response, self.clock)) {
            self.by_use.remove(&used);
        }
    }

    fn remove(&mut self, key: &StoreKey) -> Option<()> {
        let (response, used) = self.by_id.remove(key)?;
        self.by_use.remove(&used);
        self.bytes -= response.bytes();
        Some(())
    }
}

/// Past its size, it drops those that were used longest ago.
pub(super) struct ResponseStore {
    entries: Mutex<Entries>,
    max_bytes: usize,
}

impl ResponseStore {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { entries: Mutex::default(), max_bytes }
    }

    pub(super) fn is_on(&self) -> bool {
        self.max_bytes > 0
    }

    fn lock(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `id` must be new.
    pub(super) fn insert(&self, tenant: Tenant, id: String, response: StoredResponse) {
        let (bytes, mut entries) = (response.bytes(), self.lock());
        let Some(room) = self.max_bytes.checked_sub(bytes) else { return };
        while entries.bytes > room
            && let Some((_, oldest)) = entries.by_use.pop_first()
        {
            entries.remove(&oldest);
        }
        entries.bytes += bytes;
        entries.put((tenant.key, id), Arc::new(response));
    }

    /// `field` is where the request has the id.
    pub(super) fn get(
        &self,
        tenant: Tenant,
        field: &str,
        id: &str,
    ) -> ApiResult<Arc<StoredResponse>> {
        let (key, mut entries) = ((tenant.key, id.to_owned()), self.lock());
        let response = entries.by_id.get(&key).ok_or_else(|| not_stored(field, id))?.0.clone();
        entries.put(key, response.clone());
        Ok(response)
    }

    pub(super) fn delete(&self, tenant: Tenant, field: &str, id: &str) -> ApiResult<()> {
        self.lock().remove(&(tenant.key, id.to_owned())).ok_or_else(|| not_stored(field, id))
    }
}

pub(super) fn not_stored(field: &str, id: &str) -> ApiError {
    let problem = format!(
        "`{id}` is not stored: it is unknown, deleted, or dropped for room or by a restart; send the whole conversation"
    );
    ApiError::invalid(field, problem)
        .with_status(StatusCode::NOT_FOUND)
        .with_code("response_not_found")
}
