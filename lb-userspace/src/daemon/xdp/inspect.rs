//! What `capture` and `doctor` ask of the XDP tier.

use crate::{
    capture::{Order, Reasons, Source},
    daemon::Refusal,
    dataplane::{Dataplane, tap::Filter},
};

pub fn tap(dataplane: &mut Dataplane, order: &Order) -> Result<Source, Refusal> {
    let unknown =
        |what| Refusal::NotFound(format!("there is no {what}; `lodestone status` lists them"));
    let service = order.service.as_ref().map(|name| {
        dataplane.service_number(name).ok_or_else(|| unknown(format!("service {name:?}")))
    });
    let backends = order.backend.map(|backend| {
        let numbers = Some(dataplane.backend_numbers(backend)).filter(|it| !it.is_empty());
        numbers.ok_or_else(|| unknown(format!("backend {backend}")))
    });
    let (service, backends) = (service.transpose()?, backends.transpose()?);
    if dataplane.is_capturing() {
        return Err(Refusal::NotNow("another capture is running; wait for it, or end it".into()));
    }
    let filter = Filter { service, backends, ..order.filter.clone() };
    let (tap, names) = dataplane.tap(&filter).map_err(Refusal::Failed)?;
    Ok(Source { tap, reasons: Reasons::of_balancer(), names: Some(names) })
}
